"""What the methods share that put a head on a backbone, and learn from labels."""
