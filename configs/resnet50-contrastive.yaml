# The method of small-images for photographs, on timm's ResNet-50. It is unmeasured at this size.
method: contrastive
epochs: 100
min_steps: 2000
batch_size: 1024
model: resnet50
crops: {size: 224, count: 3, shrink: 0.714, brightness: 0.6, contrast: 0.6, saturation: 0.6, blur_probability: 0.5}
optim: {base_lr: 0.004}
