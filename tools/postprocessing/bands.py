"""Long curves in few points, and several curves in one place."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from postprocessing.metrics import Column

MOST_POINTS = 150


@dataclass(frozen=True)
class Band:
    """A curve in about MOST_POINTS groups of neighbouring steps. A spike of one step stays in `most`."""

    x: Column
    mean: Column
    least: Column
    most: Column


def thin(x: Column, y: Column) -> Band:
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(y) <= MOST_POINTS:
        return Band(x, y, y, y)
    # The first groups are smaller, since most happens there; and the curve ends where the run does.
    even = np.arange(MOST_POINTS) * len(y) // MOST_POINTS
    starts = np.unique([*even, *2 ** np.arange(int(even[1]).bit_length()), len(y) - 1])
    sizes = np.diff(starts, append=len(y))
    return Band(
        np.add.reduceat(x, starts) / sizes,
        np.add.reduceat(y, starts) / sizes,
        np.minimum.reduceat(y, starts),
        np.maximum.reduceat(y, starts),
    )


def thin_rate(x: Column, rates: Column) -> Band:
    """The mean of rates is that of the times that they stand for."""
    times = thin(x, 1 / np.where(rates > 0, rates, np.nan))
    return Band(times.x, 1 / times.mean, 1 / times.most, 1 / times.least)


def sparse(x: Column) -> Column:
    """Of rising positions, those that a figure can show apart."""
    x = x[np.isfinite(x)]
    if len(x) <= MOST_POINTS or x[0] == x[-1]:
        return x[:MOST_POINTS]
    return x[np.unique(np.floor((x - x[0]) / (x[-1] - x[0]) * MOST_POINTS), return_index=True)[1]]


def draw_band(axes: Any, band: Band, colour: str, **style: Any) -> None:
    if band.least is not band.most:
        axes.fill_between(band.x, band.least, band.most, color=colour, alpha=0.16, linewidth=0)
    axes.plot(band.x, band.mean, color=colour, **({"marker": "."} if len(band.x) == 1 else {}) | style)


def covers(upper: Any, lower: Any, tolerance: float) -> bool:
    """Whether one of matplotlib's lines hides a good part of another."""
    x, y = lower.get_xydata().T
    heights = np.interp(x, *upper.get_xydata().T, left=np.nan, right=np.nan)
    return bool(np.mean(np.abs(heights - y) <= tolerance) > 0.25)


def keep_visible(axes: Any) -> None:
    """Equal lines take turns in dashes, and equal markers lie inside each other."""
    tolerance = 1e-3 * axes.dataLim.height
    for is_marked in (False, True):
        lines = [
            line
            for line in axes.lines
            if len(line.get_xydata()) and (line.get_marker() != "None") == is_marked
        ]
        for place, line in enumerate(lines):
            under = sum(covers(line, other, tolerance) for other in lines[:place])
            over = sum(covers(other, line, tolerance) for other in lines[place + 1 :])
            line.set_markersize(line.get_markersize() + 3 * min(over, 3))
            if under and line.get_linestyle() == "-":
                line.set_dashes([5 * (over + 1), 5 * under])
