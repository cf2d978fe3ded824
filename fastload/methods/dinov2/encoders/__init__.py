"""The kinds of backbone that DINOv2's method can train."""
