# Trains on two CPU cores, on any data set of 100 images or more. For trying things out.
epochs: 20
batch_size: 64
model: {width: 64, depth: 2, heads: 2, patch_size: 8, drop_path: 0.0, layerscale: 0.1}
head: {hidden: 256, bottleneck: 64, prototypes: 256}
crops: {global_size: 32, local_size: 16, local_crops: 4, local_scale: [0.1, 0.4], blur_sigma: [0.1, 0.5]}
loss: {centering: sinkhorn_knopp}
optim: {peak_lr: 0.003, layerwise_decay: 1.0, patch_embed_lr_multiplier: 1.0, weight_decay: [0.04, 0.1]}
teacher: {momentum: [0.9, 1.0], temperature: [0.04, 0.04]}
eval: {bank: 10000, queries: 5000}
