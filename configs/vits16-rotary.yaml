# The shape of DINOv3's ViT-S/16, with rotary positions and four registers, and DINOv2's recipe.
preset: vits16
model: {positions: rotary, registers: 4}
