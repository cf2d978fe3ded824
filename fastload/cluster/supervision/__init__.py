"""Watching ranks and peers, and ending or restarting a job after a fault."""
