# tiny with Muon, which learns sooner.
preset: tiny
optim: {name: muon}
