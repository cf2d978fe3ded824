"""The file of `embed`: writing it, adding to it, pooling its rows, and reading it in place of a model."""
