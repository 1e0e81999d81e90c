"""The figures of where time, memory and the experts' tokens go."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.ticker import MaxNLocator

from postprocessing import units
from postprocessing.experts import Loads
from postprocessing.figures import COLOURS, INK, Panel, add_legend, literal
from postprocessing.run import Run

# Of the parts of a stacked bar, so that none is taken for a run's colour.
SHADES = (
    *("#33506b", "#6f94b3", "#b7cde0", "#8a6d3b", "#d2b47c", "#4d7358"),
    *("#a3c4a8", "#7d5a7a", "#c9aec6", "#6e7781", "#c8ced4", "#a85c50"),
)


def phase_names(runs: Sequence[Run]) -> list[str]:
    """Those in which any time was spent."""
    spent = {name for run in runs for name, phase in run.summary.phases.items() if phase.most > 0}
    return [
        name for name in dict.fromkeys(name for run in runs for name in run.summary.phases) if name in spent
    ]


def memory_uses(runs: Sequence[Run]) -> list[str]:
    """Those that take any."""
    uses = dict.fromkeys(use for run in runs for use in run.summary.planned)
    return [use for use in uses if any(run.summary.planned.get(use) for run in runs)]


def draw_phases(runs: Sequence[Run], axes: Any) -> None:
    names = phase_names(runs)
    timed = [(run, colour) for run, colour in zip(runs, COLOURS, strict=False) if run.summary.phases]
    thickness = 0.75 / len(timed)
    for place, (run, colour) in enumerate(timed):
        phases = {names.index(name): phase for name, phase in run.summary.phases.items() if name in names}
        y = np.array(list(phases)) + (place - (len(timed) - 1) / 2) * thickness
        least, mean, most = (1e3 * np.array([(p.least, p.mean, p.most) for p in phases.values()])).T
        whiskers = np.maximum([mean - least, most - mean], 0)
        pen = {"ecolor": INK, "elinewidth": 0.8, "capsize": 1.5, "capthick": 0.8}
        axes.barh(y, mean, thickness, color=colour, xerr=whiskers, error_kw=pen)
    axes.set_yticks(range(len(names)), [literal(name) for name in names])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel("milliseconds in a step")


def draw_stacks(axes: Any, labels: Sequence[str], parts: dict[str, list[float]]) -> list[Any]:
    """A horizontal bar for each label, made of its value of each part. Returns the parts' handles."""
    ends = np.zeros(len(labels))
    handles = []
    for place, values in enumerate(parts.values()):
        handles.append(
            axes.barh(range(len(labels)), values, 0.6, left=ends, color=SHADES[place % len(SHADES)])
        )
        ends += values
    axes.set_yticks(range(len(labels)), [literal(label) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(False, axis="y")
    return handles


def add_legend_above(axes: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    add_legend(axes, handles, labels, loc="lower right", bbox_to_anchor=(1, 1), ncol=4, columnspacing=1.2)


def draw_memory(runs: Sequence[Run], axes: Any) -> None:
    runs = [run for run in runs if run.summary.planned]
    largest = max(max(run.summary.measured_bytes(), sum(run.summary.planned.values())) for run in runs)
    factor, unit = units.size_unit(largest)
    parts = {use: [run.summary.planned.get(use, 0) / factor for run in runs] for use in memory_uses(runs)}
    handles = draw_stacks(axes, [run.name for run in runs], parts)
    measured = [run.summary.measured_bytes() / factor for run in runs]
    handles += axes.plot(measured, range(len(runs)), "D", color=INK, markeredgecolor="white")
    add_legend_above(axes, handles, [*(use.replace("_", " ") for use in parts), "measured"])
    axes.set(xlim=(0, 1.06 * largest / factor), xlabel=f"{unit} on the largest rank")


def phase_panel(runs: Sequence[Run]) -> Panel:
    caption = "Whiskers span the quickest and slowest rank."
    height = min(0.7 + len(phase_names(runs)) * (0.15 + 0.05 * len(runs)), 8)
    return Panel("phases", "Time per phase", caption, partial(draw_phases, runs), height)


def memory_panel(runs: Sequence[Run]) -> Panel:
    caption = "A diamond is the measured peak."
    return Panel(
        "memory", "Memory against the plan", caption, partial(draw_memory, runs), 1.4 + 0.35 * len(runs)
    )


def draw_loads(loads: Loads, axes: Any) -> None:
    around_even = TwoSlopeNorm(1, 0, max(2, loads.recent.max()))
    image = axes.imshow(loads.recent, cmap="RdBu_r", norm=around_even, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, label="times an even share")
    rows = range(0, len(loads.layers), 1 + len(loads.layers) // 12)
    axes.set_yticks(rows, [f"{loads.layers[row]:.0f}" for row in rows])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="expert", ylabel="layer")
    axes.grid(False)


def load_panels(runs: Sequence[Run]) -> list[Panel]:
    return [
        Panel(
            f"expert-loads-{number}",
            "Experts' loads" + (f": {run.name}" if len(runs) > 1 else ""),
            "Over the last tenth of the run.",
            partial(draw_loads, run.loads),
        )
        for number, run in enumerate(runs, 1)
        if run.loads
    ]
