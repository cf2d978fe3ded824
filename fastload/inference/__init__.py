"""Using a trained model: embeddings, near-duplicates and pictures."""
