# The official long recipe for ViT-g/14.
preset: vitl14
model: {width: 1536, depth: 40, heads: 24}
