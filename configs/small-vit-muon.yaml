# small-vit with Muon, which learns sooner.
preset: small-vit
min_steps: 500
optim: {name: muon}
