"""Engines that fail, and that an engine's own process can import."""

import os
import signal
import sys

from hanet.edge.backends.onnxruntime import OnnxRuntimeBackend


class TouchyBackend(OnnxRuntimeBackend):
    """Its engine raises an error on any frame with a white corner, and on every frame after that one."""

    name = "touchy"

    def version(self):
        return "1"

    def load(self, bundle, precision, engine):
        loaded = super().load(bundle, precision, engine)
        run, poisoned = loaded._run, []

        def touchy(batch):
            if poisoned or (batch[:, 0, 0] == 255).all(axis=1).any():
                poisoned.append(True)
                raise RuntimeError("illegal memory access")
            return run(batch)

        loaded._run = touchy
        return loaded


class HalfAnswering:
    """A job whose process begins an answer, and then hangs."""

    size = 8

    def open(self):
        os.write(int(sys.argv[1]), (1000).to_bytes(4, "big"))
        signal.pause()
