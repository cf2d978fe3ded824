# Every setting of this run. fastload rewrites this file at each start.
version: 1
seed: 0
epochs: 20.0
steps: 4
batch_size: 4
init: null
sync_every: 1
model: {width: 8, depth: 1, heads: 2, patch_size: 4, registers: 0, ffn: mlp, mlp_ratio: 4.0,
  drop_path: 0.0, layerscale: 0.1, position_grid: null, position_offset: 0.1, position_antialias: false}
head: {layers: 3, hidden: 8, bottleneck: 4, prototypes: 8}
separate_ibot_head: false
ibot_head: {layers: 3, hidden: 8, bottleneck: 4, prototypes: 8}
crops:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  global_size: 16
  local_size: 8
  local_crops: 4
  global_scale: [0.32, 1.0]
  local_scale: [0.1, 0.4]
  ratio: [0.75, 1.3333333333333333]
  flip_probability: 0.5
  jitter_probability: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey_probability: 0.2
  blur_probabilities: [1.0, 0.1, 0.5]
  blur_sigma: [0.1, 0.5]
  solarize_probabilities: [0.0, 0.2, 0.0]
masks:
  probability: 0.5
  ratio: [0.1, 0.5]
loss: {centering: centering, center_momentum: 0.9, student_temperature: 0.1, dino_weight: 1.0,
  ibot_weight: 1.0, koleo_weight: 0.1}
optim:
  base_lr: 0.004
  peak_lr: 0.003
  final_lr: 1.0e-06
  warmup: 0.1
  warmup_steps: null
  freeze_last_layer: 0.01
  freeze_last_layer_steps: null
  freeze_backbone: 0.0
  backbone_lr_multiplier: 1.0
  weight_decay: [0.04, 0.1]
  layerwise_decay: 1.0
  patch_embed_lr_multiplier: 1.0
  clip_grad: 3.0
  betas: [0.9, 0.999]
teacher:
  momentum: [0.9, 1.0]
  temperature: [0.04, 0.04]
  temperature_warmup: 0.3
  temperature_warmup_steps: null
data: {order: random, shuffle_window_mb: null, num_workers: auto, decoder: auto, image_field: null,
  label_field: null}
compute: {micro_batch: auto, precision: auto, sharding: hybrid, wire: bf16, activation_checkpointing: false,
  compile: false}
eval: {every: null, bank: 10000, queries: 5000, k: 20, resize: null}
trackers: []
log_every: 10
checkpoint_minutes: 10.0
checkpoint_every: null
