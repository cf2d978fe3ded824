"""Learning to name the class of every pixel."""
