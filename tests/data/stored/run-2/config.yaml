# Every setting of this run. fastload rewrites this file at each start.
version: 1
method: distill
seed: 0
epochs: 100.0
steps: 4
extended_from: []
batch_size: 4
sync_every: 1
size_schedule: []
optim:
  base_lr: 0.001
  peak_lr: 0.003
  final_lr: 1.0e-06
  warmup: 0.05
  warmup_steps: null
  weight_decay: [0.05, 0.05]
  clip_grad: 1.0
  betas: [0.9, 0.999]
data: {order: random, shuffle_window_mb: null, num_workers: auto, decoder: auto, image_field: null,
  label_field: null}
compute: {micro_batch: auto, precision: auto, sharding: none, wire: bf16, activation_checkpointing: false,
  compile: auto, hang_seconds: 60.0}
eval: {every: 300, bank: 10000, queries: 10000, k: 20, resize: 8}
trackers: []
log_every: 10
checkpoint_minutes: 10.0
checkpoint_every: null
teacher: vit.safetensors
teacher_size: 8
student: vit.safetensors
crops:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  size: 8
  scale: [0.7, 1.0]
  ratio: [0.75, 1.3333333333333333]
  flip_probability: 0.5
  jitter_probability: 0.0
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey_probability: 0.0
loss: {vector_weight: 1.0, map_weight: 1.0, temperature: 0.07, queue: 8}
