"""Starting one process per GPU on every node, and watching them. It knows nothing of DINOv2."""
