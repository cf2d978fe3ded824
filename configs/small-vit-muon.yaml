# small-vit with Muon, which learns sooner.
preset: small-vit
optim: {name: muon}
