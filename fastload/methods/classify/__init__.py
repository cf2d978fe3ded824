"""Learning to name an image's class, or its several classes."""
