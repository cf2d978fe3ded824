# Classifies images of about 28 to 32 pixels, such as Fashion-MNIST and CIFAR, from scratch. Trains on two CPU cores.
method: classify
epochs: 10
min_steps: 300
batch_size: 128
model: convnet
crops: {size: 32, scale: [0.7, 1.0], ratio: [0.9, 1.1], erase_probability: 0.25}
optim: {name: muon, peak_lr: 0.005}
compute: {sharding: none}  # half a million weights are not worth gathering
eval: {resize: 32}
