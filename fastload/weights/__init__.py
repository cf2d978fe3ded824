"""Reading and writing models, with one module for each library's format. It knows nothing of runs."""
