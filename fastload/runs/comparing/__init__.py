"""`compare`: several runs side by side, from what their folders hold. Nothing here imports torch."""
