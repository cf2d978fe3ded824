# ViT-B/16 with the ImageNet-1k recipe. There is no official recipe for this size.
batch_size: 1024
model: {width: 768, depth: 12, heads: 12, drop_path: 0.2}
