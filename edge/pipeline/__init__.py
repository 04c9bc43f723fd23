"""A frame's path, from its arrival to its events."""
