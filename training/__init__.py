"""Training a checkpoint by the HAnet paper's recipes. `hanet train` is public; these Python names are not."""

__all__: list[str] = []
