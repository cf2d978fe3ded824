"""From the arguments of `train` to a launched job. Only this package knows both the trainer and the methods."""
