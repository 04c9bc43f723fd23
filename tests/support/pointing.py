"""Synthetic frames with blue spots that stand for blood, and small hand-set models that point to those."""

import numpy as np
import onnx
from PIL import Image
from tools import SIZE, some_frames

from hanet.edge.bundle.graphs import GraphBuilder

SIDE = 64
OPTIONS = "--preprocessing=0-1", "--classes=bleeding"


def spotted(frame, x, y, radius):
    """The frame with a spot, and its mask."""
    rows, columns = np.ogrid[: len(frame), : len(frame)]
    mask = (columns - x) ** 2 + (rows - y) ** 2 <= radius**2
    return np.where(mask[..., None], np.uint8([20, 40, 220]), frame), mask


def write_spotted_set(folder, seed, count):
    """Every other frame has a spot, whose mask is in `masks`."""
    (folder / "masks").mkdir(parents=True)
    random, rows = np.random.default_rng(seed), ["file,label,case"]
    for number, frame in enumerate(some_frames(count, seed=seed)):
        if number % 2:
            frame, mask = spotted(frame, *random.integers(25, SIZE - 25, 2), random.choice([7, 10, 15]))
            Image.fromarray(mask).save(folder / "masks" / f"{number}.png")
        Image.fromarray(frame).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{'bleeding' if number % 2 else 'normal'},case{seed}-{number // 10}")
    (folder / "labels.csv").write_text("\n".join(rows))


class Model(GraphBuilder):
    def __init__(self, sides=(SIDE, SIDE)):
        super().__init__(18)
        self.sides = sides

    def op(self, kind, *inputs, **attributes):
        name = f"n{len(self.nodes)}"
        tensors = [
            x if isinstance(x, str) else self.constant(f"{name}.{n}", x, "i8" if isinstance(x, list) else "f4")
            for n, x in enumerate(inputs)
        ]
        return self.node(kind, tensors, name, **attributes)

    def blue(self, stride=1):
        """Eight channels of how much bluer than red each place is."""
        weight = np.broadcast_to(np.reshape([-1, 0, 1], (1, 3, 1, 1)) / 9, (8, 3, 3, 3))
        x = self.op("Relu", self.op("Conv", "picture", weight, np.full(8, 0.3), pads=[1] * 4))
        return self.op("AveragePool", x, kernel_shape=[stride] * 2, strides=[stride] * 2) if stride > 1 else x

    def planes(self, x, *gains):
        return self.op("Conv", x, np.reshape(gains, (-1, 1, 1, 1)) * np.ones((1, 8, 1, 1)), -5.0 * np.array(gains))

    def save(self, path, output, **metadata):
        value = onnx.helper.make_tensor_value_info
        model = self.model([value("picture", 1, [1, 3, *self.sides])], [value(output, 0, None)])
        model = onnx.shape_inference.infer_shapes(model)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
        return path


def write_segmenter(path):
    model = Model()
    return model.save(path, model.planes(model.blue(), 1.5))


def write_detector(path, listed=False, classes=("bleeding",), **metadata):
    """As Ultralytics decodes boxes: each side is the mean of a distribution, which a fixed convolution takes."""
    model, cells = Model(), (SIDE // 4) ** 2
    op, x = model.op, model.blue(4)
    logits = op("Conv", x, np.random.default_rng(0).normal(0, 0.1, (16, 8, 1, 1)), np.tile([0, 0, 1, 2.0], 4))
    spread = op("Softmax", op("Transpose", op("Reshape", logits, [1, 4, 4, cells]), perm=[0, 2, 1, 3]), axis=1)
    reach = op("Reshape", op("Conv", spread, np.arange(4.0).reshape(1, 4, 1, 1) * 7), [1, 4, cells])
    centres = np.tile(np.indices((SIDE // 4,) * 2)[::-1].reshape(2, -1) * 4 + 2.0, (2, 1))
    corners = op("Add", op("Mul", reach, np.array([[-1.0], [-1], [1], [1]])), centres)
    uneven = np.random.default_rng(1).normal(0, 0.2, (len(classes), cells))
    scores = op("Sigmoid", op("Add", op("Reshape", model.planes(x, 1.5), [1, 1, cells]), uneven))
    if listed:
        top = op("TopK", scores, [8], axis=2)
        model.nodes[-1].output.append("places")
        boxes = op("GatherElements", corners, op("Concat", *["places"] * 4, axis=1), axis=2)
        output = op("Transpose", op("Concat", boxes, top, op("Mul", top, 0.0), axis=1), perm=[0, 2, 1])
    else:
        to_centres = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])
        output = op("Concat", op("MatMul", to_centres, corners), scores, axis=1)
    recorded = {
        "author": "Ultralytics",
        "task": "detect",
        "imgsz": f"[{SIDE}, {SIDE}]",
    }
    return model.save(path, output, **recorded | {"names": str(dict(enumerate(classes)))} | metadata)
