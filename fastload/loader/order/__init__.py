"""Which sample each rank takes at each step."""
