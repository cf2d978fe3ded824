"""Backbones as plain modules, their weights, and what can be applied to them from outside."""
