"""Arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..edge import Crop, HanetError, Reading
from ..evaluation.gate import Limits
from ..evaluation.label_rows import LabelOptions
from ..export.exporter import ExportOptions

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder made by `hanet export`.")]
DataPath = Annotated[Path, Argument(metavar="DATA", help="A label file (CSV, TSV or xlsx), or class folders.")]
Recordings = Annotated[
    list[Path], Argument(metavar="RECORDING...", help="Videos or image folders, one for each recording.")
]
Sensitivity = Annotated[float, Option(help="The share that must be found, such as 0.9.")]
Threshold = Annotated[float | None, Option(help="Flag at this score instead of the bundle's threshold.")]
Fps = Annotated[float, Option(help="The capsule's frames a second.")]
CropBox = Annotated[str | None, Option(help="X,Y,WIDTH,HEIGHT of the capsule's view in the picture.")]
Frames = Annotated[int, Option(help="The most frames to calibrate on; a quarter are held out.")]
Records = Annotated[Path | None, Option(help="The folder for the release record; by default BUNDLE-records.")]
NewFolder = Annotated[Path, Option(help="A new folder for the results.")]

_LABELS, _CHECKPOINT, _LIMITS = (
    "Reading labels",
    "How it was trained, unless `hanet train` recorded that",
    "The most that may be lost",
)


@dataclass(frozen=True)
class Target:
    backend: str
    precision: str


def target_options(
    backend: Annotated[str, Option(help="auto, tensorrt, tensorrt-rtx, torch, openvino or onnxruntime.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, fp16 or int8.")] = "auto",
) -> Target:
    return Target(backend.lower(), precision.lower())


def _items(text: str) -> list[str]:
    return text.strip("()[] ").replace(",", " ").split()


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        red, green, blue = map(float, _items(text) * (3 if len(_items(text)) == 1 else 1))
    except ValueError:
        raise HanetError(f"{option} is {text!r}; expected three numbers, such as 0.5,0.5,0.5") from None
    return [red, green, blue]


def export_options(
    order: Annotated[
        str | None, Option(help="Of the fused layers: l2,l3,l4 by default.", rich_help_panel=_CHECKPOINT)
    ] = None,
    ulcer_index: Annotated[
        int | None, Option(help="Which of the two outputs is ulcer: 1 by default.", rich_help_panel=_CHECKPOINT)
    ] = None,
    channels: Annotated[
        str | None, Option(help="rgb (the default) or bgr, as in training.", rich_help_panel=_CHECKPOINT)
    ] = None,
    mean: Annotated[
        str | None,
        Option(
            help="For pixels in 0..1, in the order of --channels; ImageNet's by default.", rich_help_panel=_CHECKPOINT
        ),
    ] = None,
    std: Annotated[str | None, Option(help="As for --mean.", rich_help_panel=_CHECKPOINT)] = None,
    size: Annotated[
        int | None, Option(help="The side of a frame: 480 pixels by default.", rich_help_panel=_CHECKPOINT)
    ] = None,
    mask_diameter: Annotated[
        int | None, Option(help="7/8 of the size by default; 0 for no mask.", rich_help_panel=_CHECKPOINT)
    ] = None,
    fp16: Annotated[bool, Option(help="Also write the FP16 graph.")] = True,
    state_dict: Annotated[
        str | None, Option(metavar="KEY", help="Which one, if the checkpoint holds several, such as `state_dict_ema`.")
    ] = None,
) -> ExportOptions:
    layers = None if order is None else _items(order.lower().replace("layer", "l"))
    return ExportOptions(
        layers,
        ulcer_index,
        channels and channels.lower(),
        _numbers("--mean", mean),
        _numbers("--std", std),
        size,
        mask_diameter,
        fp16,
        state_dict,
    )


def listed(given: list[str] | None) -> list[str]:
    """The items of an option that is repeated, or separated by commas."""
    return [label.strip() for text in given or [] for label in text.split(",") if label.strip()]


def label_options(
    root: Annotated[
        Path | None, Option(help="The images' folder; by default the label file's.", rich_help_panel=_LABELS)
    ] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook; by default the first.", rich_help_panel=_LABELS)] = None,
    file_column: Annotated[str | None, Option(help="The column of file names.", rich_help_panel=_LABELS)] = None,
    label_column: Annotated[str | None, Option(help="The column of labels.", rich_help_panel=_LABELS)] = None,
    case_column: Annotated[
        str | None, Option(help="The column of patients or videos.", rich_help_panel=_LABELS)
    ] = None,
    area_column: Annotated[str | None, Option(help="The column of ulcer areas.", rich_help_panel=_LABELS)] = None,
    case_pattern: Annotated[
        str | None,
        Option(
            help="A regular expression that finds the case in a file's name, such as `'^([^_]+)_'`.",
            rich_help_panel=_LABELS,
        ),
    ] = None,
    ulcer: Annotated[
        list[str] | None, Option(help="The labels that count as ulcer, separated by commas.", rich_help_panel=_LABELS)
    ] = None,
    normal: Annotated[
        list[str] | None, Option(help="The labels that count as normal.", rich_help_panel=_LABELS)
    ] = None,
) -> LabelOptions:
    columns = file_column, label_column, case_column, area_column
    return LabelOptions(root, sheet, *columns, case_pattern, listed(ulcer), listed(normal))


def limit_options(
    max_auc_loss: Annotated[float, Option(help="Of AUC.", rich_help_panel=_LIMITS)] = Limits.auc,
    max_ulcer_loss: Annotated[
        float, Option(help="As a share of the ulcer frames that the reference flags.", rich_help_panel=_LIMITS)
    ] = Limits.ulcers,
    max_specificity_loss: Annotated[
        float, Option(help="As a share: 0.03 is 3 points.", rich_help_panel=_LIMITS)
    ] = Limits.specificity,
) -> Limits:
    return Limits(max_auc_loss, max_ulcer_loss, max_specificity_loss)


def crop_option(crop: CropBox = None) -> Crop | None:
    return None if crop is None else Crop.parse(crop)


def recording_options(fps: Fps = 2.0, crop: CropBox = None) -> Reading:
    return reading_options(fps, crop)


def reading_options(
    fps: Fps = 2.0,
    crop: CropBox = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Use the file's own times, for a varying rate.")] = False,
    sample: Annotated[bool, Option("--sample", help="Take one frame a period, for a screen grabber.")] = False,
) -> Reading:
    return Reading(fps, crop_option(crop), timestamps, sample)
