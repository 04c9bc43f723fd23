"""The five models of the HAnet paper's headline figure (Wang et al., 2019), and what it published of them."""

from ..edge import Bundle
from ..export.architectures import architecture

SIZE = 480
METRICS = ("accuracy", "sensitivity", "specificity", "f1", "f2", "auc")
MODELS = {
    "vgg16": (0.9085, 0.9012, 0.9202, 0.9087, 0.9040, 0.9656),
    "densenet121": (0.9126, 0.9047, 0.9207, 0.9118, 0.9074, 0.9658),
    "inception_resnet_v2": (0.9145, 0.9081, 0.9212, 0.9138, 0.9102, 0.9706),
    "resnet34": (0.9147, 0.9053, 0.9241, 0.9133, 0.9084, 0.9698),
    "hanet34": (0.9205, 0.9164, 0.9242, 0.9199, 0.9177, 0.9726),
}


def published(bundle: Bundle) -> dict[str, float] | None:
    """Only for an untrained stand-in of the paper's very network: a trained one has an accuracy of its own."""
    manifest = bundle.manifest
    for arch, figures in MODELS.items():
        if manifest.untrained and manifest.preprocessing.size == SIZE and manifest.network == architecture(arch):
            return dict(zip(METRICS, figures, strict=True))
    return None
