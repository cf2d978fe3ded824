"""--minutes: a run that times itself, and fits its length to a budget."""
