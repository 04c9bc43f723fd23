"""Measurements of speed and memory, as ratios within one run."""

__all__: list[str] = []
