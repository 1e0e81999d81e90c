"""The figures of a quantity over the course of runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from postprocessing.figures import COLOURS, Panel
from postprocessing.metrics import Column
from postprocessing.run import Run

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


@dataclass(frozen=True)
class Track:
    """The steps of a run that are to be drawn."""

    run: Run
    colour: str
    rows: slice
    positions: Column  # of all the run's rows, on the horizontal axis

    def x(self) -> Column:
        return self.positions[self.rows]

    def y(self, name: str) -> Column:
        return self.run.metrics[name][self.rows]

    def restarts(self) -> Column:
        rows = np.searchsorted(self.run.metrics.steps, self.run.restarts())
        return sparse(self.positions[np.sort(rows[(rows >= self.rows.start) & (rows < self.rows.stop)])])


def draw_band(axes: Any, band: Band, colour: str, **style: Any) -> None:
    if band.least is not band.most:
        axes.fill_between(band.x, band.least, band.most, color=colour, alpha=0.16, linewidth=0)
    axes.plot(band.x, band.mean, color=colour, **({"marker": "."} if len(band.x) == 1 else {}) | style)


def draw_validation(axes: Any, track: Track, values: Column, line: str, initial: float = np.nan) -> None:
    """`initial` is the value before the first step."""
    band = thin(np.append(0, track.x()), np.append(initial if track.rows.start == 0 else np.nan, values))
    every = max(1, len(band.x) // 25)
    dots = {"marker": "o", "markersize": 5, "markerfacecolor": "white", "markevery": every}
    axes.plot(band.x, band.mean, color=track.colour, linestyle=line, zorder=3, **dots)


def draw_metric(name: str, factor: float = 1) -> Callable[[Any, Track], None]:
    """A line for training and circles for validation, which are joined where they stand alone."""

    def draw(axes: Any, track: Track) -> None:
        is_of_steps = name in track.run.metrics.columns
        if is_of_steps:
            draw_band(axes, thin(track.x(), factor * track.y(name)), track.colour)
        initial = factor * track.run.summary.figures.get(f"initial_valid_{name}", np.nan)
        line = "none" if is_of_steps else "-"
        draw_validation(axes, track, factor * track.y(f"valid_{name}"), line, initial)

    return draw


def draw_task(name: str) -> Callable[[Any, Track], None]:
    def draw(axes: Any, track: Track) -> None:
        draw_validation(axes, track, 100 * track.y(f"{name}/accuracy"), "-")
        draw_validation(axes, track, 100 * track.y(f"{name}/accuracy_norm"), ":")

    return draw


def draw_learning_rate(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("lr")), track.colour)


def draw_norm(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("grad_norm")), track.colour)


def draw_loss_scale(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("loss_scale")), track.colour, drawstyle="steps-mid")
    if "grad_norm" in track.run.metrics.columns:
        skipped = sparse(track.x()[~np.isfinite(track.y("grad_norm"))])
        along_the_foot = axes.get_xaxis_transform()
        axes.plot(skipped, np.full(len(skipped), 0.03), "|", color=track.colour, transform=along_the_foot)


def draw_throughput(axes: Any, track: Track) -> None:
    draw_band(axes, thin_rate(track.x(), track.y("tokens_per_s")), track.colour)


def from_zero(axes: Any) -> None:
    axes.set_ylim(0, 1.08 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)


def counts_from_zero(axes: Any) -> None:
    from_zero(axes)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def logarithmic_if_wide(axes: Any) -> None:
    if axes.dataLim.y1 > 30 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        from_zero(axes)


def in_powers_of_two(axes: Any) -> None:
    if axes.dataLim.y1 >= axes.dataLim.y0 > 0:
        axes.set_ylim(axes.dataLim.y0 / 2.2, axes.dataLim.y1 * 2.2)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.10g}"))


class Curves:
    def __init__(self, runs: Sequence[Run], against: str) -> None:
        self.runs = runs
        self.unit = " or ".join(sorted({run.unit() for run in runs}))
        self.label = {"step": "step", "tokens": self.unit, "hours": "hours in steps"}[against]
        self.against = against

    def positions(self, run: Run) -> Column:
        if self.against == "hours":
            return np.nancumsum(run.metrics["seconds"]) / 3600
        return run.metrics[self.against]

    def tracks(self, steps: range) -> list[Track]:
        rows = [slice(*np.searchsorted(run.metrics.steps, [steps.start, steps.stop])) for run in self.runs]
        return [
            Track(run, colour, part, self.positions(run))
            for run, colour, part in zip(self.runs, COLOURS, rows, strict=False)
            if part.stop > part.start
        ]

    def drawing(
        self,
        tracks: Sequence[Track],
        label: str,
        draw_track: Callable[[Any, Track], None],
        scale: Callable[[Any], None] | None = None,
    ) -> Callable[[Any], None]:
        def draw(axes: Any) -> None:
            for track in tracks:
                draw_track(axes, track)
            if scale:
                scale(axes)
            axes.set_ylim(axes.get_ylim())  # the marks below do not count
            for track in tracks:
                mark = {"colors": track.colour, "linewidth": 0.8, "linestyles": (0, (3, 3)), "alpha": 0.7}
                axes.vlines(track.restarts(), 0, 1, transform=axes.get_xaxis_transform(), **mark)
            axes.set(xlabel=self.label, ylabel=label)
            if self.against != "hours":
                axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
                if axes.get_xlim()[1] >= 1e5:
                    axes.xaxis.set_major_formatter(EngFormatter(sep=""))

        return draw

    def panels(self, steps: range) -> list[Panel]:
        tracks = self.tracks(steps)
        if not tracks:
            return []
        first = min(int(track.y("step")[0]) for track in tracks)
        last = max(int(track.y("step")[-1]) for track in tracks)
        late = range(first + (last - first) // 4, last + 1)
        circles = "Circles are validation."
        draw_loss = draw_metric("loss")
        panels = [
            Panel("loss", "Loss", circles, self.drawing(tracks, "loss", draw_loss)),
            Panel(
                "loss-late",
                "Loss, enlarged",
                f"From step {late.start:,}.",
                self.drawing(self.tracks(late), "loss", draw_loss),
            ),
        ]
        for name, title, label, factor in [
            ("margin", "Reward margin", "margin", 1),
            ("accuracy", "Accuracy", "accuracy, %", 100),
            ("chosen_logp", "Chosen replies", "log-probability", 1),
            ("rejected_logp", "Rejected replies", "log-probability", 1),
        ]:
            if any(run.metrics.has(name) or run.metrics.has(f"valid_{name}") for run in self.runs):
                drawing = self.drawing(tracks, label, draw_metric(name, factor))
                panels.append(Panel(name.replace("_", "-"), title, circles, drawing))
        for name in dict.fromkeys(name for run in self.runs for name in run.metrics.tasks()):
            drawing = self.drawing(tracks, "accuracy, %", draw_task(name))
            # The name may become a file's.
            key = "task-" + re.sub(r"[^\w-]", "_", name)
            panels.append(Panel(key, f"Task {name}", "The dotted line is accuracy_norm.", drawing))
        rate = self.drawing(tracks, "learning rate", draw_learning_rate, from_zero)
        norm = self.drawing(tracks, "gradient norm", draw_norm, logarithmic_if_wide)
        scale = self.drawing(tracks, "loss scale", draw_loss_scale, in_powers_of_two)
        throughput = self.drawing(tracks, f"{self.unit} per second", draw_throughput, counts_from_zero)
        return [
            *panels,
            Panel("learning-rate", "Learning rate", "", rate),
            Panel("gradient-norm", "Gradient norm", "Before clipping.", norm),
            Panel("loss-scale", "Loss scale", "A tick at the foot is a step that was skipped.", scale),
            Panel("throughput", "Throughput", "Of all ranks, without validation.", throughput),
        ]
