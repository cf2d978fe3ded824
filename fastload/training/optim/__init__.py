"""Optimisers, and the schedule of their rates."""
