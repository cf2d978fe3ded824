# tiny with Muon, which learns sooner.
preset: tiny
min_steps: 500
optim: {name: muon}
