"""The run folder: checkpoints, metrics and reading a model back."""
