"""What a run trains on, and this rank's micro-batches of it."""
