"""The training run: settings, sharding, the step and the loop."""
