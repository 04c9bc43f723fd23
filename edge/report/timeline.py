"""The score over time, as SVG. It holds numbers and our own words alone, so a page may insert it as it is."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..study.overview import Overview
from ..study.reading_time import clock_time

_COLUMNS = 600
_COLOURS = {"quiet": "#5b7f9f", "flag": "#c21a0e"}
"""For a PDF, in which the page's styles do not reach a drawing."""
_HATCH = (
    '<defs><pattern id="hatch" width="10" height="10" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="10" height="10" fill="#ffd23f"/><rect width="4" height="10" fill="#3a2d00"/></pattern></defs>'
)


def _runs(marked: NDArray[np.bool_]) -> Iterator[list[int]]:
    yield from np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()


def _bars(kind: str, heights: Iterable[tuple[int, float]]) -> str:
    path = "".join(f"M{column} 100v-{max(3, round(100 * height))}h1V100z" for column, height in heights)
    return f'<path fill="{_COLOURS[kind]}" class="{kind}" d="{path}"/>'


def timeline(overview: Overview, from_s: float, to_s: float) -> str:
    """Each column shows its highest score. One frame that was not examined hatches its column, however long that is."""
    span = max(to_s - from_s, overview.period)
    columns = min(_COLUMNS, round(span / overview.period))

    def column(time_s: NDArray[np.floating]) -> NDArray[np.intp]:
        return ((time_s - from_s) / span * columns + 0.01).astype(np.intp).clip(0, columns - 1)

    times = np.array(overview.times)
    shown = times >= from_s
    places, scores, flags = column(times[shown]), np.array(overview.scores)[shown], np.array(overview.flags)[shown] > 0
    peaks = np.full(columns, -1.0)
    np.fmax.at(peaks, places, scores.astype(np.float64))
    flagged, skipped, unexamined, unfamiliar = (np.zeros(columns, bool) for _ in range(4))
    unfamiliar_times = np.array(overview.unfamiliar_times)
    unfamiliar[column(unfamiliar_times[unfamiliar_times >= from_s])] = True
    flagged[places[flags]], skipped[places[np.isnan(scores)]] = True, True
    for gap in overview.gaps:
        end = gap.from_s if not gap.length_known else to_s if gap.to_s is None else gap.to_s
        if end >= from_s:
            first, last = column(np.array([gap.from_s, max(gap.from_s, end - overview.period / 2)]))
            unexamined[first : last + 1] = True

    def spans(marked: NDArray[np.bool_], attributes: str) -> str:
        return "".join(
            f'<rect x="{100 * a / columns:.2f}%" width="{100 * (b - a) / columns:.2f}%" {attributes}/>'
            for a, b in _runs(marked)
        )

    start = overview.runs[-1].start if overview.runs else None
    level = f"{90 - 80 * (start.threshold if start else 0.5):.1f}%"
    line = f'<line class="threshold" x2="100%" y1="{level}" y2="{level}" stroke="#566070" stroke-dasharray="6 5"/>'
    label = f"Scores from {clock_time(from_s)} to {clock_time(to_s)}"
    ticks = "".join(f"<span>{clock_time(from_s + span * step / 4)[:-2]}</span>" for step in range(5))
    return (
        f'<svg class="timeline" role="img" aria-label="{label}">{_HATCH}'
        + spans(unfamiliar, 'class="unfamiliar" fill="#b67be0" height="100%"')
        + spans(unexamined, 'class="unscored" height="100%" fill="url(#hatch)"')
        + spans(skipped, 'class="skipped" fill="#566070" y="93%" height="7%"')
        + spans(flagged, f'class="flag" fill="{_COLOURS["flag"]}" height="7%"')
        + f'<svg y="10%" width="100%" height="80%" viewBox="0 0 {columns} 100" preserveAspectRatio="none">'
        + _bars("quiet", ((c, peaks[c]) for c in np.flatnonzero((peaks >= 0) & ~flagged & ~unfamiliar).tolist()))
        + _bars("flag", ((c, peaks[c]) for c in np.flatnonzero(flagged).tolist()))
        + f"</svg>{'' if start and start.models else line}</svg>"  # Several models have no one threshold.
        + f'<div class="ticks">{ticks}</div>'
    )
