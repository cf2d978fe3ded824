"""Starting one process per GPU on every node, and watching them. It knows nothing of DINOv2."""

JOIN_TIMEOUT_S = 900  # It is here so that the commands can declare it without importing torch.
