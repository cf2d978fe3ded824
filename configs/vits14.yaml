# The released ViT-S/14's shape, with the ImageNet-1k recipe.
preset: vits16
model: {patch_size: 14}
crops: {local_size: 98}
