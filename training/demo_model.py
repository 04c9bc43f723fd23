"""A small HAnet, trained on synthetic frames in under a minute. It is for the demo and the tests, not for patients."""

from pathlib import Path

import numpy as np

from ..edge.bundle.model import Network, Preprocessing
from ..edge.core.errors import require
from ..edge.core.progress import SILENT, Progress
from ..evaluation.synthetic import labelled_frames
from ..export.recorded import KEY, Recorded

_NETWORK = Network(depth=18, variant="l23", widths=(16, 32, 48, 64), order=("l2", "l3", "l4"))
_BATCH = 16


def train_demo_model(
    checkpoint: Path, size: int, *, mask_diameter: int = 0, steps: int = 150, seed: int = 1, progress: Progress = SILENT
) -> None:
    """Write a checkpoint for frames of `size`, marked as synthetic."""
    require("export")
    import torch
    from safetensors.torch import save_file

    from ..export.network import FrameModel, HAnet

    recorded = Recorded(network=_NETWORK, preprocessing=Preprocessing(size=size, mask_diameter=mask_diameter))
    examples = list(labelled_frames(seed, cases=40, per_case=16, size=size))
    frames = torch.from_numpy(np.stack([image for image, _, _ in examples]))
    labels = torch.tensor([int(area > 0) for _, _, area in examples])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        net = HAnet(_NETWORK).train()
        model = FrameModel(net, recorded.preprocessing)
        optimiser = torch.optim.AdamW(net.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
        for step in progress.track(range(steps), "Training a small HAnet", steps):
            chosen = torch.randint(len(frames), (_BATCH,))
            logits = net(model.normalise(frames[chosen].rot90(step % 4, (1, 2))))
            loss = torch.nn.functional.cross_entropy(logits, labels[chosen], label_smoothing=0.02)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            schedule.step()
    weights = {name: tensor.contiguous() for name, tensor in net.state_dict().items()}
    save_file(weights, checkpoint, metadata={"synthetic": "true", KEY: recorded.model_dump_json()})
