"""The `hanet` command. Its commands and options are public; its Python names are not."""

__all__: list[str] = []
