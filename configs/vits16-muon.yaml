# vits16 with Muon. That wins in small runs, but is unmeasured at this size.
preset: vits16
optim: {name: muon}
