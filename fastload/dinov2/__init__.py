"""The DINOv2 method. It knows nothing of loaders or FSDP."""
