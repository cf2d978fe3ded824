"""Converting the data that users have into beton files. Nothing here imports torch."""
