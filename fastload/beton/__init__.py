"""FFCV's beton file format: its layout, a reader and a writer. Nothing here imports torch."""
