"""What all figures share: their look, and how they become files."""

import argparse
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from postprocessing.files import InputError, replace_file

# The first six stay apart for colour-blind readers.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#6a3d9a", "#8c564b", "#9a9a00", "#e7298a", "#555555", "#00a0b0"),
)
INK, FAINT = "#24292f", "#8c959f"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "lockstep",
}
matplotlib.rcdefaults()  # a user's own may ask for LaTeX
matplotlib.rcParams.update(STYLE)
logging.getLogger("matplotlib").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Panel:
    name: str  # of its files
    title: str
    caption: str
    draw: Callable[[Any], None]  # on matplotlib's Axes
    height: float = 2.9  # inches
    is_flat: bool = False  # the page then leaves it out


def literal(text: str) -> str:
    """A user's text, short enough for a figure, and not to be read as a formula."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return (text if len(text) <= 32 else "\N{HORIZONTAL ELLIPSIS}" + text[-31:]).replace("$", r"\$")


def add_legend(axes: Any, handles: Sequence[Any], labels: Sequence[str], **placement: Any) -> None:
    # Set afterwards, since legend() would drop a label that begins with an underscore.
    legend = axes.legend(handles, ["?"] * len(handles), **placement)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(literal(label))


def render(panel: Panel, file_format: str, names: Sequence[str] = ()) -> bytes:
    """With several `names`, a legend gives their colours, unless the panel has a legend of its own."""
    figure = Figure(figsize=(5.6, panel.height), constrained_layout=True)
    axes = figure.add_subplot()
    panel.draw(axes)
    if len(names) > 1 and axes.get_legend() is None and not axes.images:
        add_legend(axes, [Line2D([], [], color=colour) for colour in COLOURS[: len(names)]], names)
    content = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
    with warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw that text
        figure.savefig(content, format=file_format, dpi=300, metadata=undated)
    return content.getvalue()


def check_outputs(options: argparse.Namespace) -> None:
    output = options.output
    if output and (output.is_dir() or output.suffix.lower() not in ("", ".html", ".htm")):
        raise InputError(f"--output {output} is not a name for a page; use NAME.html, or --figures DIR")


def write_figures(panels: Sequence[Panel], names: Sequence[str], options: argparse.Namespace) -> None:
    for panel in panels if options.figures else []:
        for file_format in options.formats:
            replace_file(options.figures / f"{panel.name}.{file_format}", render(panel, file_format, names))
