"""FFCV's beton file format: layout, reader and writer. No torch."""
