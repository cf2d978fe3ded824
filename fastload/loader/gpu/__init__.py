"""Rendering a plan with Triton."""
