"""Backbones as plain modules, the architectures that describe them, and what can be applied to them from outside."""
