"""lockstep-scaling plot."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from postprocessing import page, units
from postprocessing.figures import COLOURS, FAINT, Panel, check_outputs, write_figures
from postprocessing.files import InputError
from postprocessing.metrics import Column
from postprocessing.overview import describe_agreement
from postprocessing.resources import add_legend_above, draw_stacks, phase_names
from postprocessing.run import Run, read_run, short_names
from postprocessing.study import Study, read_study
from postprocessing.text_table import print_table

WARM_UP = 0.2  # the share of a job's steps that is not timed


@dataclass(frozen=True)
class Series:
    """The jobs of a study that have run."""

    name: str
    kind: str
    runs: list[Run]
    ranks: Column
    rates: Column  # [3, jobs]: the quartiles of the steps' throughput

    def ideal(self) -> Column:
        """In both kinds of study, the throughput should grow as the ranks do."""
        return self.rates[1, 0] * self.ranks / self.ranks[0]

    def rows(self) -> list[list[str]]:
        heading = ["ranks", f"{self.runs[0].unit()}/s", "speed-up", "efficiency", "memory"]
        rows = [heading + ["beside the first"] * (self.kind == "strong")]
        for run, ranks, rate, ideal in zip(self.runs, self.ranks, self.rates[1], self.ideal(), strict=True):
            row = [f"{ranks:.0f}", units.count(rate), f"{rate / self.rates[1, 0]:.2f}", f"{rate / ideal:.1%}"]
            row.append(units.size(run.summary.measured_bytes()))
            if self.kind == "strong":
                row.append("" if run is self.runs[0] else describe_agreement(self.runs[0], run))
            rows.append(row)
        return rows


def quartiles(run: Run) -> Column:
    rates = run.metrics["tokens_per_s"]
    return np.nanpercentile(rates[int(WARM_UP * len(rates)) :], [25, 50, 75])


def read_series(study: Study, name: str) -> Series:
    runs = {}
    for ranks in study.ranks:
        path = study.run(ranks)
        run = read_run(path, units.counted(ranks, "rank")) if (path / "metrics.csv").exists() else None
        if run is None or run.status not in ("stopped", "finished", "paused") or not len(run.metrics):
            print(f"Left out: {path} ({run.status if run else 'has not run'}).", file=sys.stderr)
        elif (found := run.summary.facts.get("ranks", str(ranks))) != str(ranks):
            raise InputError(
                f"{path} ran on {found} ranks, and not {ranks}; mend {study.job(ranks)} and run it again"
            )
        else:
            runs[ranks] = run
    if not runs:
        raise InputError(f"no job of {study.directory} has ended yet; {study.directory}/submit starts them")
    rates = np.array([quartiles(run) for run in runs.values()]).T
    return Series(
        name if study.kind in name else f"{name} ({study.kind})",
        study.kind,
        list(runs.values()),
        np.array(list(runs), float),
        rates,
    )


def draw_over_ranks(axes: Any, studies: Sequence[Series], values: Sequence[Column]) -> None:
    for series, (lower, median, upper), colour in zip(studies, values, COLOURS, strict=False):
        axes.errorbar(
            series.ranks, median, [median - lower, upper - median], fmt="o-", ms=4, capsize=2, color=colour
        )
    ranks = sorted({int(count) for series in studies for count in series.ranks})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_xticks([], minor=True)
    axes.set_xlabel("ranks")


def draw_efficiency(studies: Sequence[Series], axes: Any) -> None:
    axes.axhline(1, color=FAINT, linestyle="--")
    draw_over_ranks(axes, studies, [series.rates / series.ideal() for series in studies])
    axes.set(ylim=(0, max(1.1, 1.05 * axes.dataLim.y1)), ylabel="efficiency")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_rates(studies: Sequence[Series], axes: Any) -> None:
    for series, colour in zip(studies, COLOURS, strict=False):
        axes.plot(series.ranks, series.ideal(), "--", color=colour, alpha=0.5)
    draw_over_ranks(axes, studies, [series.rates for series in studies])
    axes.set(yscale="log", ylabel=f"{studies[0].runs[0].unit()} per second")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    is_narrow = axes.dataLim.y1 < 10 * axes.dataLim.y0
    axes.yaxis.set_minor_formatter(EngFormatter(sep="") if is_narrow else NullFormatter())


def draw_shares(series: Series, axes: Any) -> None:
    means = [{name: phase.mean for name, phase in run.summary.phases.items()} for run in series.runs]
    parts = {
        name: [each.get(name, 0) / (sum(each.values()) or 1) for each in means]
        for name in phase_names(series.runs)
    }
    add_legend_above(axes, draw_stacks(axes, [run.name for run in series.runs], parts), list(parts))
    axes.set(xlim=(0, 1), xlabel="share of the time")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def main(options: argparse.Namespace) -> int:
    if len(options.studies) > len(COLOURS):
        raise InputError(f"a figure cannot tell so many studies apart; give {len(COLOURS)} at most")
    check_outputs(options)
    studies = list(map(read_series, map(read_study, options.studies), short_names(options.studies)))
    for series in studies:
        print(series.name)
        print_table(series.rows())

    curves = [
        Panel(
            "efficiency",
            "Efficiency",
            "Throughput per rank, over the smallest job's.",
            partial(draw_efficiency, studies),
        ),
        Panel("scaling", "Throughput", "Dashed is perfect scaling.", partial(draw_rates, studies)),
    ]
    shares = [
        Panel(
            f"phases-{number}",
            "Time per phase",
            "",
            partial(draw_shares, series),
            1.5 + 0.3 * len(series.runs),
        )
        for number, series in enumerate(studies, 1)
    ]
    names = [series.name for series in studies]
    write_figures(curves + shares, names, options)
    if options.output:
        method = f"Points and bars are the median and quartiles of the steps after the first {WARM_UP:.0%}."
        sections = [
            page.section(
                series.name, page.grid(page.table(series.rows()[0], series.rows()[1:]), page.figure(panel))
            )
            for series, panel in zip(studies, shares, strict=True)
        ]
        legend = list(map(page.coloured, names, COLOURS))
        page.write_page(
            options.output,
            "Lockstep: scaling",
            legend,
            page.note(method),
            page.grid(*map(page.figure, curves)),
            *sections,
        )
    return 0
