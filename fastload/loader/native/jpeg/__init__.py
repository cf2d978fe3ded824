"""JPEG decoding from compiled code.

Decoding is most of a worker's time, and most of that goes to Huffman codes. So the common kind of JPEG has a decoder of
our own (`baseline.py`), which reads two codes at a time. It gives libjpeg-turbo's pixels, bit for
bit, and it judges nothing: any other kind of file, and any oddity, goes to that library (`library.py`).
"""
