"""Keeping batches ahead of their consumer: engines, prefetching and tuning."""
