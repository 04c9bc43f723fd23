"""`hanet optimise`: the fastest plan on this device that meets a bundle's criteria."""

__all__: list[str] = []
