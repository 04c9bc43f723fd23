"""From a checkpoint to a bundle. It imports without torch, and asks for it when it is needed."""

from .exporter import export_bundle
from .options import ExportOptions

__all__ = ["ExportOptions", "export_bundle"]
