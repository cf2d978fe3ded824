"""Choosing which samples go into which file, and writing those files safely."""
