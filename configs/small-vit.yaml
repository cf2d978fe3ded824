# DINOv2 on images of about 28 to 32 pixels. small-images learns far sooner, but its model is no ViT.
epochs: 6
batch_size: 64
model: {width: 96, depth: 3, heads: 3, patch_size: 7, drop_path: 0.0, layerscale: 0.1}
head: {hidden: 256, bottleneck: 64, prototypes: 512}
crops:
  global_size: 28
  local_size: 14
  local_crops: 4
  global_scale: [0.6, 1.0]
  local_scale: [0.2, 0.5]
  blur_probabilities: [0, 0, 0]
  solarize_probabilities: [0, 0, 0]
loss: {centering: sinkhorn_knopp}
optim: {peak_lr: 0.002, layerwise_decay: 1.0, patch_embed_lr_multiplier: 1.0, weight_decay: [0.04, 0.1]}
teacher: {momentum: [0.97, 1.0], temperature: [0.04, 0.04]}
compute: {sharding: none}  # half a million weights are not worth gathering
eval: {bank: 10000, queries: 10000, resize: 28}
