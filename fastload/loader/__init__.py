"""Order → plan → read → decode → render."""
