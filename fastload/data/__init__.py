"""Data sets: where each sample lies, in any number of betons, local or in object storage."""
