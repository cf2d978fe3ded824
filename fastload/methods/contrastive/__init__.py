"""Learning by telling crops of one image from those of others. It needs no teacher and no prototypes."""
