# Distillation for images of up to about 64 pixels, grey or colour. It ends within 30 minutes on two CPU cores.
method: distill
steps: 900
batch_size: 64
teacher_size: 84
student: resnet18
crops: {size: 56, scale: [0.7, 1.0], jitter_probability: 0.0, grey_probability: 0.0}
optim: {peak_lr: 0.003}
compute: {sharding: none}
eval: {every: 300, bank: 10000, queries: 10000, resize: 56}
