"""Choosing an engine, and keeping it running."""
