"""Recipes, their operations, and the plan of random choices that the renderers carry out."""
