"""A run's settings, and how presets, files and flags become them."""
