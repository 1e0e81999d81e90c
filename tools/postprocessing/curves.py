"""The figures of a quantity over the course of runs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from postprocessing.bands import draw_band, keep_visible, sparse, thin, thin_rate
from postprocessing.figures import COLOURS, Panel, add_legend
from postprocessing.metrics import Column
from postprocessing.run import Run, number_validation_data
from postprocessing.validation import Scores, number_alike

# One for each set of validation data.
MARKERS = "os^Dv<>phPX*"
MOST_IN_A_FIGURE = 6
MOST_NAMES = 48


@dataclass(frozen=True)
class Track:
    """The steps of a run that are to be drawn."""

    run: Run
    colour: str
    marker: str
    rows: slice
    positions: Column  # of all the run's rows, on the horizontal axis

    def x(self) -> Column:
        return self.positions[self.rows]

    def y(self, name: str) -> Column:
        return self.run.metrics[name][self.rows]

    def restarts(self) -> Column:
        rows = np.searchsorted(self.run.metrics.steps, self.run.restarts())
        return sparse(self.positions[np.sort(rows[(rows >= self.rows.start) & (rows < self.rows.stop)])])


def draw_scores(axes: Any, track: Track, scores: Scores, colour: str, line: str = "-") -> None:
    """Step 0 stands for the first weights."""
    steps = track.y("step")
    shown = (scores.steps >= (steps[0] if track.rows.start else 0)) & (scores.steps <= steps[-1])
    x = np.interp(scores.steps[shown], np.append(0, steps), np.append(0, track.x()))
    band = thin(x, scores.values[shown])
    every = max(1, len(band.x) // 25)
    dots = {"marker": track.marker, "markersize": 5, "markerfacecolor": "white", "markevery": every}
    axes.plot(band.x, band.mean, color=colour, linestyle=line, zorder=3, **dots)


def draw_metric(name: str, factor: float = 1) -> Callable[[Any, Track], None]:
    """A line for training and markers for validation, which are joined where they stand alone."""

    def draw(axes: Any, track: Track) -> None:
        metrics = track.run.metrics
        is_of_steps = name in metrics.columns
        if is_of_steps:
            draw_band(axes, thin(track.x(), factor * track.y(name)), track.colour)
        initial = track.run.summary.figures.get(f"initial_valid_{name}", np.nan)
        scores = Scores(np.append(0, metrics.steps), factor * np.append(initial, metrics[f"valid_{name}"]))
        draw_scores(axes, track, scores, track.colour, "none" if is_of_steps else "-")

    return draw


def draw_side_by_side(named: dict[str, Scores], axes: Any, track: Track) -> None:
    for scores, colour in zip(named.values(), COLOURS, strict=False):
        draw_scores(axes, track, scores, colour)
    add_legend(axes, [Line2D([], [], color=colour) for colour in COLOURS[: len(named)]], list(named))


def draw_of_run(by_run: dict[int, Scores], axes: Any, track: Track) -> None:
    draw_scores(axes, track, by_run[id(track.run)], track.colour)


def dataset_losses(run: Run) -> dict[str, Scores]:
    return {name: scores for name, scores in run.validation.items() if name}


def task_scores(column: str, run: Run) -> dict[str, Scores]:
    return {
        name: Scores(run.metrics.steps, 100 * run.metrics[f"{name}/{column}"]) for name in run.metrics.tasks()
    }


def is_flat(tracks: Sequence[Track], name: str) -> bool:
    values = np.concatenate([track.y(name) for track in tracks])
    return len(np.unique(values[np.isfinite(values)])) < 2


def stand_still(curves: Iterable[Scores]) -> bool:
    """Whether all have one value, over more than one validation."""
    each = [scores.values for scores in curves]
    return max(map(len, each)) > 1 and len(np.unique(np.concatenate(each))) < 2


def draw_learning_rate(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("lr")), track.colour)


def draw_norm(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("grad_norm")), track.colour)
    if "grad_norm" in track.run.metrics.columns:
        skipped = sparse(track.x()[~np.isfinite(track.y("grad_norm"))])
        axes.vlines(skipped, 0, 0.04, colors=track.colour, transform=axes.get_xaxis_transform())


def draw_loss_scale(axes: Any, track: Track) -> None:
    draw_band(axes, thin(track.x(), track.y("loss_scale")), track.colour, drawstyle="steps-mid")


def draw_load(axes: Any, track: Track) -> None:
    if loads := track.run.loads:
        x = np.interp(loads.steps, track.y("step"), track.x(), left=np.nan, right=np.nan)
        draw_band(axes, thin(x, loads.busiest), track.colour)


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
        self.markers = [MARKERS[number] for number in number_validation_data(runs)]

    def positions(self, run: Run) -> Column:
        if self.against == "hours":
            return np.nancumsum(run.metrics["seconds"]) / 3600
        return run.metrics[self.against]

    def tracks(self, steps: range) -> list[Track]:
        rows = [slice(*np.searchsorted(run.metrics.steps, [steps.start, steps.stop])) for run in self.runs]
        return [
            Track(run, colour, marker, part, self.positions(run))
            for run, colour, marker, part in zip(self.runs, COLOURS, self.markers, rows, strict=False)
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
            keep_visible(axes)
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

    def named_panels(
        self,
        tracks: Sequence[Track],
        key: str,
        title: str,
        label: str,
        read: Callable[[Run], dict[str, Scores]],
    ) -> list[Panel]:
        """A figure has one run's datasets or tasks, or else the runs that scored one of them alike."""
        each = [read(track.run) for track in tracks]
        names = list(dict.fromkeys(name for named in each for name in named))[:MOST_NAMES]
        panels = []
        if len(self.runs) == 1:
            for first in range(0, len(names), MOST_IN_A_FIGURE):
                shown = {name: each[0][name] for name in names[first:][:MOST_IN_A_FIGURE]}
                drawing = self.drawing(tracks, label, partial(draw_side_by_side, shown))
                suffix = f"-{first // MOST_IN_A_FIGURE + 1}" if first else ""
                panels.append(Panel(key + suffix, title, "", drawing, is_flat=stand_still(shown.values())))
            return panels
        for name in names:
            found = [(track, named[name]) for track, named in zip(tracks, each, strict=True) if name in named]
            numbers = number_alike([scores for _, scores in found], Scores.is_alike)
            draw = partial(draw_of_run, {id(track.run): scores for track, scores in found})
            for number in range(max(numbers) + 1):
                alike = [track for (track, _), own in zip(found, numbers, strict=True) if own == number]
                file = f"{key}-{len(panels) + 1}-" + re.sub(r"[^\w-]", "_", name[-40:])
                caption = "The other runs scored other samples of it." if max(numbers) else ""
                still = stand_still(scores for _, scores in found)
                panels.append(
                    Panel(file, f"{title}: {name}", caption, self.drawing(alike, label, draw), is_flat=still)
                )
        return panels

    def panels(self, steps: range) -> list[Panel]:
        tracks = self.tracks(steps)
        if not tracks:
            return []
        first = min(int(track.y("step")[0]) for track in tracks)
        last = max(int(track.y("step")[-1]) for track in tracks)
        late = range(first + (last - first) // 4, last + 1)
        circles = "Circles are validation."
        if len(set(self.markers)) > 1:
            circles = "Markers are validation. Those of different shapes are of different data."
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
        panels += self.named_panels(tracks, "datasets", "Validation loss by dataset", "loss", dataset_losses)
        for column, title in (("accuracy", "Task scores"), ("accuracy_norm", "Task scores, normalised")):
            key = "tasks-" + column.replace("_", "-")
            panels += self.named_panels(tracks, key, title, f"{column}, %", partial(task_scores, column))
        if any(run.loads for run in self.runs):
            drawing = self.drawing(tracks, "times an even share", draw_load, from_zero)
            panels.append(Panel("busiest-expert", "Busiest expert", "Its tokens, in any layer.", drawing))
        rate = self.drawing(tracks, "learning rate", draw_learning_rate, from_zero)
        norm = self.drawing(tracks, "gradient norm", draw_norm, logarithmic_if_wide)
        scale = self.drawing(tracks, "loss scale", draw_loss_scale, in_powers_of_two)
        throughput = self.drawing(tracks, f"{self.unit} per second", draw_throughput, counts_from_zero)
        ticks = "Before clipping. A tick at the foot is a step that was skipped."
        return panels + [
            Panel(key, title, caption, drawing, is_flat=is_flat(tracks, column))
            for key, title, caption, drawing, column in [
                ("learning-rate", "Learning rate", "", rate, "lr"),
                ("gradient-norm", "Gradient norm", ticks, norm, "grad_norm"),
                ("loss-scale", "Loss scale", "", scale, "loss_scale"),
                ("throughput", "Throughput", "Of all ranks, without validation.", throughput, "tokens_per_s"),
            ]
        ]
