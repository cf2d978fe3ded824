# Segments things of up to about 50 pixels, from scratch. Trains on two CPU cores.
method: segment
epochs: 20
min_steps: 1000
batch_size: 16
model: convnet
convnet: {widths: [32, 64, 128]}
decoder: {widths: [16, 24, 48, 96]}
crops: {size: 64, scale: [0.8, 1.25], ratio: [0.9, 1.1]}
optim: {name: muon, peak_lr: 0.01, cooldown: linear}
compute: {sharding: none}  # so few weights are not worth gathering
