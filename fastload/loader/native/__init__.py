"""The compiled side of the loader: worker threads that read, decode and render without ever taking the GIL."""
