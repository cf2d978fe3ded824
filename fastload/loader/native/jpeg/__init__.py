"""JPEG decoding from compiled code.

Decoding is most of a worker's time, and most of that goes to Huffman codes. So the common kinds of JPEG, baseline and
progressive, have a decoder of our own (`decoding.py`), which reads two codes at a time where it can. It gives
libjpeg-turbo's pixels, bit for bit, and it judges nothing: any other kind of file, and any oddity, goes to that
library (`library.py`).
"""
