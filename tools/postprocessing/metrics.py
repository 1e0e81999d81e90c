"""metrics.csv as columns: as Lockstep writes it, in the middle of a row, or as a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from postprocessing.files import InputError, read_text

Column: TypeAlias = NDArray[np.float64]

MOST_BYTES = 1 << 30  # about ten million steps
BLOCK_ROWS = 10000
# Others, such as a user's notes, are passed over.
NAMES = (
    *("step", "tokens", "loss", "lr", "grad_norm", "loss_scale", "seconds"),
    *("valid_loss", "valid_accuracy", "tokens_per_s"),
    *("margin", "accuracy", "chosen_logp", "rejected_logp"),
    *("valid_margin", "valid_chosen_logp", "valid_rejected_logp"),
    "fingerprint",
)
TASK_COLUMN = re.compile(r"(.+)/accuracy(_norm)?")
FINGERPRINT = re.compile(r"[0-9a-f]{16}")


def is_known(name: str) -> bool:
    return name in NAMES or TASK_COLUMN.fullmatch(name) is not None


def fingerprint_number(cell: str) -> float:
    """The 52 bits of it that a float holds; NaN if there is none, or if a spreadsheet has mangled it."""
    digits = cell.strip()
    return int(digits[:13], 16) if FINGERPRINT.fullmatch(digits) else np.nan


class Metrics:
    """Rows in the order of their steps. An empty cell, and any cell of an absent column, is NaN."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns
        self.steps = columns["step"]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def has(self, name: str) -> bool:
        return bool(np.isfinite(self[name]).any())

    def tasks(self) -> list[str]:
        """Those that have a score."""
        matches = (TASK_COLUMN.fullmatch(name) for name in self.columns if self.has(name))
        return list(dict.fromkeys(match[1] for match in matches if match))

    def within(self, steps: range) -> "Metrics":
        first, stop = np.searchsorted(self.steps, [steps.start, steps.stop])
        return Metrics({name: column[first:stop] for name, column in self.columns.items()})

    def last_step(self) -> int:
        return int(self.steps[-1]) if len(self) else 0


def no_metrics() -> Metrics:
    return Metrics({"step": np.empty(0)})


def find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its place among the lines, the separator, and the names."""
    for place, line in enumerate(lines[:20]):
        for separator in ",;\t":
            names = [name.strip(' "').lower().replace(" ", "_") for name in line.split(separator)]
            if "step" in names and "loss" in names:
                return place, separator, names
    raise InputError(f"{path} has no header with `step` and `loss`; give a run's metrics.csv, saved as UTF-8")


def has_decimal_commas(rows: Sequence[str], separator: str) -> bool:
    """Where there are dots too, either could group thousands, so the commas are left to be refused."""
    return separator != "," and not any("." in row for row in rows)


def parse_rows(rows: Sequence[str], separator: str, places: dict[str, int]) -> Column:
    """[rows, places]. Raises ValueError."""
    mends = [(",", ".")] if has_decimal_commas(rows, separator) else []
    mends += [('""', ""), (f"{separator} ", separator)]
    mends += [(f"\n{separator}", f"\nnan{separator}"), (f"{separator}\n", f"{separator}nan\n")]
    mends += [(separator * 2, f"{separator}nan{separator}")] * 2  # the second is for empty cells in a row

    def mended() -> Iterator[str]:
        for first in range(0, len(rows), BLOCK_ROWS):
            text = "\n".join(["", *rows[first : first + BLOCK_ROWS], ""])
            for old, new in mends:
                text = text.replace(old, new)
            yield from text.split("\n")

    return np.loadtxt(
        mended(),
        delimiter=separator,
        quotechar='"',
        comments=None,
        usecols=list(places.values()),
        converters={places["fingerprint"]: fingerprint_number} if "fingerprint" in places else None,
        encoding="utf-8",
        ndmin=2,
    )


def blame(path: Path, lines: Sequence[str], start: int, separator: str, names: list[str]) -> InputError:
    """Goes through the rows once more, slowly, for the first cell that is wrong."""
    commas = has_decimal_commas(lines[start:], separator)
    for number, line in enumerate(lines[start:], start + 1):
        cells = next(csv.reader([line[:10000].replace("\0", "?")], delimiter=separator), [])
        if not "".join(cells).strip():
            continue
        if len(cells) != len(names):
            return InputError(
                f"{path}:{number}: the row has {len(cells)} cells, and the header {len(names)}; mend it"
            )
        for name, cell in zip(names, cells, strict=True):
            try:
                if is_known(name) and name != "fingerprint" and (cell.strip() or name == "step"):
                    np.loadtxt(
                        [cell.replace(",", ".") if commas else cell or "?"], delimiter="\0", comments=None
                    )
            except ValueError:
                return InputError(
                    f"{path}:{number}: {name} is `{cell[:40]}`; write a plain number, as in 1234.5"
                )
    return InputError(f"{path} is not a table of numbers; give a run's metrics.csv")


def in_order(path: Path, columns: dict[str, Column]) -> Metrics:
    order = np.argsort(columns["step"], kind="stable")
    steps = columns["step"][order]
    odd = ~((steps >= 1) & (steps <= 1e15) & (steps == np.floor(steps)))
    if odd.any():
        raise InputError(f"{path} has a step {steps[odd][0]}; steps are whole numbers from 1, without dots")
    repeated = steps[1:][np.diff(steps) == 0]
    if len(repeated):
        raise InputError(f"{path} has step {repeated[0]:.0f} twice; keep each run in a file of its own")
    return Metrics({name: column[order] for name, column in columns.items()})


def read_metrics(path: Path, was_closed: bool) -> Metrics:
    """Unless the file `was_closed`, a last line without its end may be cut anywhere, and is left out."""
    # After a crash, or over NFS, the newest part of a file can read as zeros.
    lines = read_text(path, MOST_BYTES).rstrip("\0").split("\n")
    if not was_closed:
        lines.pop()
    if not any(lines):
        return no_metrics()
    header, separator, names = find_header(path, lines)
    if lines[-1].count(separator) < len(names) - 1:
        lines.pop()
    known = [name for name in names if is_known(name)]
    for name in known:
        if known.count(name) > 1:
            raise InputError(f"{path}:{header + 1}: two columns are called {name}; rename or delete one")

    is_blank = re.compile(r'[\s,;"]*').fullmatch
    rows = [line for line in lines[header + 1 :] if line[:1].isdigit() or not is_blank(line)]
    if not rows:
        return no_metrics()
    # A comma inside a number would move the cells after it into the wrong columns.
    if any(row.count(separator) != len(names) - 1 and '"' not in row for row in rows):
        raise blame(path, lines, header + 1, separator, names)
    try:
        table = parse_rows(rows, separator, {name: names.index(name) for name in known})
    except ValueError:
        raise blame(path, lines, header + 1, separator, names) from None
    return in_order(path, dict(zip(known, table.T, strict=True)))
