"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ..edge import Crop, HanetError, Policy, Reading
from ..evaluation.criteria import Limits
from ..evaluation.examinations.cache import ScoringPlan
from ..evaluation.examinations.rows import LesionOptions
from ..evaluation.label_rows import LabelOptions
from .command import Group

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder made by `hanet export`.")]
DataPath = Annotated[Path, Argument(metavar="DATA", help="A label file (CSV, TSV or xlsx), or class folders.")]
Recordings = Annotated[list[Path], Argument(metavar="RECORDING...", help="Each is a video or an image folder.")]
Sensitivity = Annotated[float, Option(help="The share that must be found, such as 0.9.")]
Threshold = Annotated[float | None, Option(help="Flag at this score instead of the bundle's threshold.")]
Fps = Annotated[float, Option(help="The capsule's frames a second.")]
CropBox = Annotated[str | None, Option(help="X,Y,WIDTH,HEIGHT of the capsule's view in the picture.")]
Frames = Annotated[int, Option(help="The most frames to calibrate on; a quarter are held out.")]
DarknessFloor = Annotated[float, Option(help="The least typical grey level, of 255, of frames to calibrate on.")]
Records = Annotated[Path | None, Option(help="The folder for the release record; by default BUNDLE-records.")]
NewFolder = Annotated[Path, Option(help="A new folder for the results.")]

FrameNumbers = Annotated[
    str | None, Option(help="In a folder of images, the labels' frame numbers are: names, or positions.")
]


def target_options(
    backend: Annotated[str, Option(help="auto, tensorrt, tensorrt-rtx, torch, openvino or onnxruntime.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, fp16 or int8.")] = "auto",
) -> dict[str, Any]:
    return {"backend": backend.lower(), "precision": precision.lower()}


def diameter(text: str | None) -> int | Literal["auto"] | None:
    if text is None or text.strip().isdecimal():
        return None if text is None else int(text)
    if text.lower() != "auto":
        raise HanetError(f"--mask-diameter is {text!r}; expected a number of pixels, auto or 0")
    return "auto"


def listed(given: list[str] | None) -> list[str]:
    """The items of an option that is repeated, or separated by commas."""
    return [label.strip() for text in given or [] for label in text.split(",") if label.strip()]


def label_options(
    root: Annotated[Path | None, Option(help="The images' folder; by default the label file's.")] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook; by default the first.")] = None,
    file_column: Annotated[str | None, Option(help="The column of file names.")] = None,
    label_column: Annotated[str | None, Option(help="The column of labels.")] = None,
    case_column: Annotated[str | None, Option(help="The column of patients or videos.")] = None,
    area_column: Annotated[str | None, Option(help="The column of ulcer areas.")] = None,
    case_pattern: Annotated[str | None, Option(help="A regex for the case in a file's name: `'^([^_]+)_'`.")] = None,
    ulcer: Annotated[list[str] | None, Option(help="The labels that count as ulcer, separated by commas.")] = None,
    normal: Annotated[list[str] | None, Option(help="The labels that count as normal.")] = None,
    places: Annotated[str | None, Option(help="Where lesions are: masks, YOLO text, COCO or CVAT; or none.")] = None,
) -> LabelOptions:
    columns = file_column, label_column, case_column, area_column
    return LabelOptions(root, sheet, *columns, case_pattern, listed(ulcer), listed(normal), places)


def limit_options(
    max_auc_loss: Annotated[float | None, Option(help="Of AUC: 0.005, or 0.01 against another network.")] = None,
    max_ulcer_loss: Annotated[float | None, Option(help="As a share of the reference's lesions: 0.03.")] = None,
    max_specificity_loss: Annotated[float | None, Option(help="As a share: 0.03, which is 3 points.")] = None,
) -> Limits:
    return Limits(max_auc_loss, max_ulcer_loss, max_specificity_loss)


def gate_options(
    limits: Annotated[Limits, Group(limit_options)],
    min_sensitivity: Annotated[float | None, Option(help="Of frames: 0.8, unless the bundle has its own.")] = None,
    min_specificity: Annotated[float | None, Option(help="Of frames: 0.5.")] = None,
    min_lesions_found: Annotated[float | None, Option(help="In recordings, as a share: 0.8.")] = None,
    max_false_findings_per_hour: Annotated[float | None, Option(help="In recordings: no limit.")] = None,
    loosen_criteria: Annotated[bool, Option("--loosen-criteria", help="Replace the bundle's by looser ones.")] = False,
) -> Limits:
    floors = min_sensitivity, min_specificity, min_lesions_found, max_false_findings_per_hour
    return Limits(limits.auc, limits.ulcers, limits.specificity, *floors, loosen_criteria)


def lesion_options(
    labels: Annotated[LabelOptions, Group(label_options)],
    rest: Annotated[str | None, Option(help="Frames that no row names are: normal, or unlabelled.")] = None,
    times: Annotated[str | None, Option(help="The labels' times are the: capsule, or player.")] = None,
    skip_missing: Annotated[bool, Option("--skip-missing", help="Leave out those that are not found.")] = False,
    frame_numbers: FrameNumbers = None,
) -> LesionOptions:
    return LesionOptions(labels, rest=rest, times=times, skip_missing=skip_missing, frame_numbers=frame_numbers)


def policy_options(
    trust: Annotated[Path | None, Option(metavar="PEM", help="Refuse a bundle that this key has not signed.")] = None,
    require_verified: Annotated[
        bool, Option("--require-verified", help="Refuse an engine that has not passed the gate here.")
    ] = False,
) -> Policy:
    return Policy(trust, require_verified)


def crop_option(crop: CropBox = None) -> Crop | None:
    return None if crop is None else Crop.parse(crop)


def reading_options(
    fps: Fps = 2.0,
    crop: CropBox = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Use the file's own times, for a varying rate.")] = False,
    sample: Annotated[bool, Option("--sample", help="Take one frame a period, for a screen grabber.")] = False,
) -> Reading:
    return Reading(fps, crop_option(crop), timestamps, sample)


def scoring_options(
    reading: Annotated[Reading, Group(reading_options)],
    target: Annotated[dict[str, Any], Group(target_options)],
    cache: Annotated[Path | None, Option(help="For their scores; by default BUNDLE-records/scores.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Of a Dask cluster to score them.")] = None,
) -> ScoringPlan:
    return ScoringPlan(reading, **target, cache=cache, scheduler=scheduler)


TargetOption = Annotated[dict[str, Any], Group(target_options)]
Labels = Annotated[LabelOptions, Group(label_options)]
PolicyOption = Annotated[Policy, Group(policy_options)]
GateLimits = Annotated[Limits, Group(limit_options)]
Criteria = Annotated[Limits, Group(gate_options)]
Lesions = Annotated[LesionOptions, Group(lesion_options)]
Scoring = Annotated[ScoringPlan, Group(scoring_options)]
CropOption = Annotated[Crop | None, Group(crop_option)]
ReadingOption = Annotated[Reading, Group(reading_options)]
