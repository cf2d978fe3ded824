"""Spreading a step over ranks: sharding, summing gradients, compressing them, and local SGD."""
