"""Finding samples' bytes, and bringing them into memory ahead of the workers."""
