"""`python -m figures NAME`: each script prints JSON."""

import functools
import json
from collections.abc import Callable
from typing import Any

import typer

from hanet.edge.core.machine import cpu_name, gpu_name

from .assembled import assemble, unfamiliar
from .bedside import page_cost, soak
from .examination import cascade, encode, whole_study
from .gpu import gpu
from .pauses import pauses
from .pipeline import against_pytorch, combined, first_score, free_engine, pipeline_cost, scan_rate
from .printing import pdf
from .pushing import push
from .scaling import scaling
from .speed import engines, paired, prefilter, pruned
from .station import station
from .stock_quantiser import stock_quantiser
from .training import training
from .ward import examinations, ward
from .worklist import worklist

_MEASURES: list[Callable[..., dict[str, Any]]] = [
    *(engines, first_score, free_engine, page_cost, prefilter, pauses, scaling, scan_rate, soak, stock_quantiser),
    *(assemble, unfamiliar, against_pytorch, cascade, encode, whole_study, gpu, station, ward, worklist, paired),
    *(examinations, pdf, training, pruned, pipeline_cost, push, combined),
]


def _printing(measure: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    @functools.wraps(measure)
    def run(**arguments: Any) -> None:
        print(json.dumps({"cpu": cpu_name(), "gpu": gpu_name(), **measure(**arguments)}, indent=1))

    return run


app = typer.Typer(add_completion=False, no_args_is_help=True)
for each in _MEASURES:
    app.command()(_printing(each))

if __name__ == "__main__":
    app()
