"""Judging a frozen backbone."""
