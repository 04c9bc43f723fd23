"""Training: so far, the demo's small model."""

__all__: list[str] = []
