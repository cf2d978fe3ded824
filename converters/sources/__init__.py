"""The kinds of source that `convert` reads, and the registry that picks one for a path."""
