# FFCV's recipe of 88 epochs. docs/classifying.md lists where this differs. It has not been trained to its end.
method: classify
epochs: 88
batch_size: 4096
model: resnetblur50
average: false
crops: {size: 256}  # That is the size for testing. Training has 160 px, and 192 px from epoch 71 on.
size_schedule: [[0, 160], [0.806818, 192]]
loss: {smoothing: 0.1, balance: 0}
optim:
  name: sgd
  base_lr: 0.425  # That makes 1.7 at this batch size.
  lr_scaling: linear
  final_lr: 0
  warmup: 0.022727
  cooldown: linear
  weight_decay: [1e-4, 1e-4]
compute: {sharding: none}
eval: {resize: 293}
