# Images of about 28 to 32 pixels, grey or colour, such as Fashion-MNIST and CIFAR. Trains on two CPU cores.
method: contrastive
epochs: 10
min_steps: 300
batch_size: 128
model: convnet
head: {layers: 0}
crops: {size: 32, count: 3, shrink: 0.625, scale: [0.3, 1.0], brightness: 0.6, contrast: 0.6, saturation: 0.6}
optim: {peak_lr: 0.005}
compute: {sharding: none}  # half a million weights are not worth gathering
eval: {bank: 10000, queries: 10000, resize: 32}
