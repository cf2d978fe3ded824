"""The start-up checks, which compare each fast way to take a step with a plain one before a run relies on it."""
