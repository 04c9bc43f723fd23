"""The recipes, and what may be changed in them. `quick` is ours; the other three are the paper's."""

from dataclasses import dataclass, field

from ..edge import HanetError
from ..edge.bundle.model import Baseline, Network
from ..export import ExportOptions
from ..export.architectures import plain

RECIPES = ("quick", "fc-only", "all-update", "imagenet")


@dataclass(frozen=True)
class Stage:
    name: str
    """The same for the same work, which is how a HAnet and its plain ResNet share their first stage."""
    network: Network | Baseline
    epochs: int
    learning_rate: float
    drops_halfway: bool = False
    linear_only: bool = False


@dataclass(frozen=True)
class Settings:
    """None takes the recipe's own value."""

    recipe: str = "quick"
    weights: str | None = None
    view: ExportOptions = field(default_factory=ExportOptions)
    epochs: int | None = None
    head_epochs: int | None = None
    optimiser: str | None = None
    learning_rate: float = 1e-3
    freeze: int = 0
    batch: int = 16
    seed: int = 0
    mixed_precision: bool = True

    def __post_init__(self) -> None:
        for option, value, known in (
            ("--recipe", self.recipe, RECIPES),
            ("--optimiser", self.optimiser or "sgd", ("sgd", "adamw")),
        ):
            if value not in known:
                raise HanetError(f"{option} is {value!r}: choose from {', '.join(known)}")
        if not 0 < self.learning_rate <= 10:
            raise HanetError(f"--learning-rate is {self.learning_rate}; expected a number above 0, such as 0.001")
        if self.quick and self.head_epochs:
            raise HanetError("--head-epochs does not go with the quick recipe: give --epochs, or --recipe fc-only")

    @property
    def quick(self) -> bool:
        return self.recipe == "quick"

    def stages(self, network: Network | Baseline, fine_tuned: bool) -> list[Stage]:
        """`fine_tuned` says that the starting weights tell ulcers already, so the first row of the recipe is done."""
        if self.quick:
            return [Stage(network.name, network, self.epochs or 12, self.learning_rate)]
        if isinstance(network, Baseline) or network.variant == "resnet" or self.recipe == "imagenet":
            return [Stage(network.name, network, self.epochs or 40, self.learning_rate, drops_halfway=True)]
        linear_only = self.recipe == "fc-only"
        epochs = self.head_epochs or (10 if linear_only else 40)
        last = Stage(
            f"{network.name}, {self.recipe}", network, epochs, self.learning_rate / 10, linear_only=linear_only
        )
        return [last] if fine_tuned else [*self.stages(plain(network), False), last]
