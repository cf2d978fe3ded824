"""The renderer for native images: any number of bands, as planes of float32.

A band's values are *levels*: 0 is the low end of its range and 1 the high end. Nothing is clipped or rounded.
"""
