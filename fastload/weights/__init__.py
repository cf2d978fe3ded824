"""Reading and writing models. `reader` and `export` lead to one module for each format."""
