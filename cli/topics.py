"""The map that `--help` shows: each command and option under its task, in this order."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

COMMANDS = {
    "Start here": "demo deploy stream scan review report",
    "Look at what you have": "info data doctor",
    "Deploy, one step at a time": "export calibrate build tune verify combine",
    "Run on a device or in a ward": "sign install rollback ward handover",
    "Measure": "evaluate compare bench",
    "Make a model, or a faster one": "train marks optimise prune distil prefilter",
    "Other tools": "contractions synthetic",
}

FEW_OPTIONS = 8
"""So many need no headings."""
USUAL = "Options"
"""Typer's own heading, which it shows first. An option that is named nowhere below goes there too."""

OWN_OPTIONS = {
    "deploy": {
        USUAL: "out sensitivity preprocessing",
        "A set for each step, in place of DATA": "calibration tune verify",
    },
    "stream": {USUAL: "out serve fps title"},
    "scan": {USUAL: "out fps title"},
    "review": {USUAL: "recording allow_change"},
    "report": {
        USUAL: "out pdf confirmed_only sort",
        "DICOM": "dicom patient_id issuer patient_name birth_date sex study_uid study_date accession source",
        "Sending to an archive": "send called_ae calling_ae ca cert key no_tls",
    },
    "export": {USUAL: "out check preprocessing untrained"},
    "calibrate": {USUAL: "frames darkness_floor repair_data"},
    "tune": {USUAL: "sensitivity false_findings_per_hour"},
    "verify": {USUAL: "backend precision threshold against scores"},
    "handover": {USUAL: "out"},
    "install": {USUAL: "into verify trust unverified allow_worse"},
    "ward": {USUAL: "notify"},
    "evaluate": {USUAL: "out threshold"},
    "compare": {USUAL: "out sensitivity"},
    "bench": {
        USUAL: "out data paper merge",
        "What the recommended choice must reach": "sensitivity specificity deadline",
        "What is timed": "backend precision frames fps source device_name",
        "More to compare with": "rivals baselines sizes calibration tune",
    },
    "train": {
        USUAL: "out weights arch val resume",
        "The classes": "classes flag",
        "Cross-validation": "folds repeats",
        "The recipe": "recipe size mask_diameter epochs head_epochs optimiser learning_rate freeze batch seed",
        "The hardware": "device mixed_precision",
    },
    "distil": {
        USUAL: "out size arch weights resume",
        "The recipe": "frames darkness_floor epochs learning_rate seed device",
    },
    "prune": {USUAL: "out keep multiple darkness_floor"},
    "optimise": {USUAL: "out minutes backend", "A set for each step, in place of DATA": "calibration tune verify"},
    "fit": {USUAL: "labels frame_numbers screen"},
}
"""By command. These come before the shared headings, and take their options from them."""

SHARED_OPTIONS = {
    "What runs": "backend precision threshold prefilter trust require_verified",
    "The page": "host port token allow_host cert key no_tls",
    "Reading frames": "fps crop timestamps sample track watch give_up_after",
    "What to ask a camera for": "camera_format camera_size camera_rate",
    "Carrying a study on": "resume create allow_change",
    "Calibrating INT8": "frames darkness_floor",
    "The least that must be reached": "min_sensitivity min_specificity min_lesions_found "
    "max_false_findings_per_hour loosen_criteria",
    "The most that may be lost": "max_auc_loss max_ulcer_loss max_specificity_loss",
    "The model": "name model_version output flag state_dict allow_code fp16",
    "How it was trained, unless that is recorded or can be measured": "preprocessing mean std channels size "
    "mask_diameter scaling order ulcer_index arch classes multi_label expect",
    "Whole recordings": "alarm_rule rest times frame_numbers skip_missing cache scheduler",
    "Reading labels": "root sheet file_column label_column case_column area_column places case_pattern ulcer normal",
    "Output": "records gate_data notify as_json debug",
}


def _grouped(items: dict[Any, Any], *tables: dict[str, str]) -> dict[Any, Any]:
    """Give each command or option the first heading that names it, and put them in that order."""
    rest, named = dict(items), {}
    for heading, names in (row for table in tables for row in table.items()):
        for name in filter(rest.__contains__, names.split()):
            named[name] = rest.pop(name)
            named[name].rich_help_panel = heading
    return rest | named


class CommandsByTask(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _grouped(dict(self.commands), COMMANDS)


class OptionsByTask(TyperCommand):
    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        options = {each.name: each for each in self.params if each not in arguments}
        if len(options) > FEW_OPTIONS:
            self.params = [*arguments, *_grouped(options, OWN_OPTIONS.get(name, {}), SHARED_OPTIONS).values()]
