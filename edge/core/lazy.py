"""Libraries that take long to load, and are imported when they are first used."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["cv2", "onnx"]


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(importlib.import_module(self._module), name))
        return value


if TYPE_CHECKING:
    import cv2
    import onnx
else:
    cv2, onnx = _Lazy("cv2"), _Lazy("onnx")
