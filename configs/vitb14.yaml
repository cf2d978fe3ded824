# The released ViT-B/14's shape, with the ImageNet-1k recipe.
preset: vitb16
model: {patch_size: 14}
crops: {local_size: 98}
