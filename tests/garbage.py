"""Keeping Python's garbage collector cheap in the tests' workers.

A worker comes to hold millions of objects from torch, timm and transformers. Going through them takes about a second,
and every run of the trainer asks for a full collection.
"""

import gc

NEW_OBJECTS_PER_COLLECTION = 50_000  # With Python's own 700, compilers spend a tenth of their time on collections.

_freeze = gc.freeze


def take_charge():
    """A run freezes objects for its steps and then unfreezes all, so it would bring back those that were set aside."""
    gc.freeze = gc.unfreeze = lambda: None
    gc.set_threshold(NEW_OBJECTS_PER_COLLECTION)


def set_survivors_aside():
    """What outlives a test is imported or cached, so later collections need not look at it."""
    gc.collect()
    _freeze()
