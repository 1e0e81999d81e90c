"""lockstep-report."""

import argparse
import time
from collections.abc import Sequence

from postprocessing import page, units
from postprocessing.bands import MOST_POINTS
from postprocessing.curves import Curves
from postprocessing.figures import COLOURS, Panel, check_outputs, write_figures
from postprocessing.files import InputError
from postprocessing.overview import describe_agreement, overview
from postprocessing.page import Markup, tag
from postprocessing.resources import load_panels, memory_panel, memory_uses, phase_names, phase_panel
from postprocessing.run import Run, Summary, number_validation_data, read_run, short_names
from postprocessing.settings import all_keys, differing_keys

LISTED_JOBS = 200


def run_labels(runs: Sequence[Run]) -> list[Markup]:
    return [page.coloured(run.name, colour) for run, colour in zip(runs, COLOURS, strict=False)]


def side_by_side(
    runs: Sequence[Run], columns: Sequence[dict[str, str]], keys: Sequence[str], kind: str
) -> Markup:
    return page.table(
        ["", *run_labels(runs)], ([key, *(each.get(key, "") for each in columns)] for key in keys), kind
    )


def overview_section(runs: Sequence[Run]) -> Markup:
    numbers = number_validation_data(runs)
    columns = [
        overview(run, f", data {chr(ord('A') + number)}" if max(numbers) else "")
        for run, number in zip(runs, numbers, strict=True)
    ]
    if len(runs) == 1:
        tiles = [
            tag("div", tag("span", key), tag("b", text), class_="card")
            for key, text in columns[0].items()
            if text
        ]
        return tag("div", *tiles, class_="tiles")
    for run, column in zip(runs[1:], columns[1:], strict=True):
        column["Metrics, beside the first run's"] = describe_agreement(runs[0], run)
    keys = all_keys(columns)
    kinds = [key.partition(", data ")[0] for key in keys]
    keys = [key for _, key in sorted(zip(map(kinds.index, kinds), keys, strict=True))]
    caution = "These runs validate on different data. Figures in different rows cannot be compared."
    notes = [page.note(caution)] if max(numbers) else []
    return page.section("Overview", *notes, side_by_side(runs, columns, keys, "numbers"))


def curves_section(runs: Sequence[Run], panels: Sequence[Panel]) -> Markup:
    if not panels:
        return page.section("Training", page.note("No step has been recorded yet."))
    legend = "An upright dashed line is a restart, a new phase or a rollback."
    if len(runs) > 1:
        legend += " Equal curves take turns."
    if any(len(run.metrics) > MOST_POINTS for run in runs):
        legend += " A curve is the mean of neighbouring steps, and its band their least and greatest value."
    figures = [page.figure(panel) for panel in panels if not panel.is_flat]
    return page.section("Training", page.note(legend), page.grid(*figures))


def phase_table(runs: Sequence[Run]) -> Markup:
    if len(runs) == 1:
        phases = {name: runs[0].summary.phases[name] for name in phase_names(runs)}
        total = sum(phase.mean for phase in phases.values())
        rows = [
            [name, *(f"{1e3 * seconds:,.2f}" for seconds in (phase.least, phase.mean, phase.most))]
            + [f"{phase.mean / total:.1%}", f"{phase.imbalance():.0%}"]
            for name, phase in phases.items()
        ]
        return page.table(["ms in a step", "least", "mean", "most", "share", "imbalance"], rows)
    rows = [[name] for name in phase_names(runs)]
    for row in rows:
        found = [run.summary.phases.get(row[0]) for run in runs]
        row += [f"{1e3 * phase.mean:,.2f} ({phase.imbalance():.0%})" if phase else "" for phase in found]
    return page.table(["ms in a step (imbalance)", *run_labels(runs)], rows)


def memory_column(summary: Summary) -> dict[str, str]:
    if not summary.planned:
        return {}
    planned, measured = sum(summary.planned.values()), summary.measured_bytes()
    sizes = summary.planned | {"planned": planned, "measured": measured}
    sizes |= {f"offloaded to the {place}": size for place, size in summary.offloaded.items()}
    sign = "+" if measured >= planned else "\N{MINUS SIGN}"
    column = {use.replace("_", " "): units.size(size) for use, size in sizes.items() if size > 0}
    return column | {"difference": sign + units.size(abs(measured - planned))}


def memory_table(runs: Sequence[Run]) -> Markup:
    columns = [memory_column(run.summary) for run in runs]
    first = [*(use.replace("_", " ") for use in memory_uses(runs)), "planned", "measured", "difference"]
    return side_by_side(runs, columns, all_keys([dict.fromkeys(first, ""), *columns]), "numbers")


def resources_section(runs: Sequence[Run], panels: Sequence[Panel]) -> Markup:
    if not panels:
        return page.section(
            "Time and memory", page.note("There is no summary.json; a job writes it after ten steps.")
        )
    steps = ", ".join(units.counted(run.summary.steps, "step") for run in runs if run.summary.steps)
    explanation = (
        f"Of the newest job ({steps}). The imbalance is how much longer than the mean the slowest rank took; "
        "the others wait for it in the phases that communicate."
    )
    cards = page.figure(panels[0]), phase_table(runs), page.figure(panels[1]), memory_table(runs)
    return page.section("Time and memory", page.note(explanation), page.grid(*cards))


def jobs_section(runs: Sequence[Run]) -> Markup:
    keys = ("first_step", "started", "ranks", "threads", "nodes", "kernels", "commit")
    rows = [
        [label, *(attempt.get(key, "") for key in keys)]
        for run, label in zip(runs, run_labels(runs), strict=True)
        for attempt in run.attempts[-LISTED_JOBS:]
    ]
    facts = [run.summary.facts for run in runs]
    content = [page.table(["", *(key.replace("_", " ") for key in keys)], rows)] if rows else []
    if any(len(run.attempts) > LISTED_JOBS for run in runs):
        content.append(page.note(f"These are the last {LISTED_JOBS} of a run; attempts.csv has all."))
    if any(facts):
        listing = side_by_side(runs, facts, all_keys(facts), "words")
        content.append(tag("details", tag("summary", "Layout and versions of the newest job"), listing))
    return page.section("Jobs", *content) if content else Markup()


def differences_section(runs: Sequence[Run]) -> Markup:
    each = [run.settings for run in runs]
    if sum(map(bool, each)) < 2:
        return Markup()
    keys = differing_keys(each)
    differences = side_by_side(runs, each, keys, "words") if keys else page.note("None, but for run.dir.")
    return page.section("Settings that differ", differences)


def settings_section(runs: Sequence[Run]) -> Markup:
    each = [run.settings for run in runs]
    listing = side_by_side(runs, each, all_keys(each), "words")
    return tag("details", tag("summary", "All settings"), listing) if any(each) else Markup()


def read_runs(options: argparse.Namespace) -> list[Run]:
    if len(options.runs) > len(COLOURS):
        raise InputError(
            f"{len(options.runs)} runs are more than a figure can tell apart; give {len(COLOURS)} at most"
        )
    if options.label and len(options.label) != len(options.runs):
        raise InputError(f"give a --label for each of the {len(options.runs)} runs, or none")
    return list(map(read_run, options.runs, options.label or short_names(options.runs)))


def main(options: argparse.Namespace) -> int:
    if not options.output and not options.figures:
        raise InputError("nothing to write; give --output FILE.html, --figures DIR, or both")
    check_outputs(options)
    runs = read_runs(options)
    curves = Curves(runs, options.against).panels(options.steps)
    if not curves and (last := max(run.metrics.last_step() for run in runs)):
        raise InputError(f"--steps leaves nothing to draw; the last step is {last}")
    curves += load_panels(runs) if curves else []
    resources = [phase_panel(runs), memory_panel(runs)] if phase_names(runs) and memory_uses(runs) else []

    write_figures(curves + resources, [run.name for run in runs], options)
    if options.output:
        page.write_page(
            options.output,
            options.title or "Lockstep: " + (runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
            run_labels(runs) if len(runs) > 1 else [],
            overview_section(runs),
            differences_section(runs),
            curves_section(runs, curves),
            resources_section(runs, resources),
            jobs_section(runs),
            settings_section(runs),
            page.note(time.strftime("Written on %Y-%m-%d at %H:%M UTC.", time.gmtime())),
        )
    return 0
