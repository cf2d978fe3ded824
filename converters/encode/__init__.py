"""Turning one sample's image and fields into the bytes that are stored."""
