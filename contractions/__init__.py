"""The offline contraction detector, used through `hanet contractions`."""

__all__: list[str] = []
