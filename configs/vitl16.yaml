# The official ImageNet-1k recipe (vitl16_short): 125,000 steps of 2,048 images there. These are the defaults.
epochs: 200
