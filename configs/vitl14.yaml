# The official long recipe: 625,000 steps of 3,072 images on ImageNet-22k.
epochs: 135
batch_size: 3072
model: {patch_size: 14, ffn: swiglu, drop_path: 0.4}
head: {prototypes: 131072, bottleneck: 384}
separate_ibot_head: true
ibot_head: {bottleneck: 256}
crops: {local_size: 98}
loss: {centering: sinkhorn_knopp}
optim: {base_lr: 2.0e-4, warmup: 0.16, freeze_last_layer: 0.002, weight_decay: [0.04, 0.2], layerwise_decay: 1.0}
teacher: {momentum: [0.994, 1.0], temperature_warmup: 0.06}
