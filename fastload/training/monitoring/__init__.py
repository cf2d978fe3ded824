"""Watching a run: metrics, warnings, evaluation and profiles."""
