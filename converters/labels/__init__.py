"""Working out splits, classes and masks from folders, tables and lists."""
