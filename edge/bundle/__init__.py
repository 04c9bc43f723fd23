"""The model as it is stored."""

from .folder import Bundle

__all__ = ["Bundle"]
