"""Training a checkpoint. `hanet train` is public; these Python names are not."""

__all__: list[str] = []
