"""valid_loss.csv: the loss on each dataset, and which samples it is of."""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from postprocessing.files import InputError, whole_lines
from postprocessing.metrics import MOST_BYTES, Column

T = TypeVar("T")


@dataclass(frozen=True)
class Scores:
    steps: Column
    values: Column
    identities: Sequence[str] = ()  # of each step's samples, where they are known

    def is_alike(self, other: "Scores") -> bool:
        """Megatron's order draws other samples for each step, so the runs may have got unequally far."""
        if not self.identities or not other.identities:
            return True
        return self.identities[-1] in other.identities or other.identities[-1] in self.identities


def number_alike(items: Sequence[T], is_alike: Callable[[T, T], bool]) -> list[int]:
    """From 0 on, with one number for those that are all alike."""
    groups: list[list[T]] = []
    numbers = []
    for item in items:
        fitting = (place for place, group in enumerate(groups) if all(is_alike(item, each) for each in group))
        numbers.append(next(fitting, len(groups)))
        if numbers[-1] == len(groups):
            groups.append([])
        groups[numbers[-1]].append(item)
    return numbers


def read_validation(path: Path) -> dict[str, Scores]:
    """By dataset. The one without a name is all of them."""
    rows = defaultdict(list)
    reader = csv.DictReader(whole_lines(path, MOST_BYTES))
    try:
        for row in reader:
            rows[row["dataset"]].append((float(row["step"]), float(row["loss"] or "nan"), row["identity"]))
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(
            f"{path}:{reader.line_num} is not as Lockstep wrote it ({error!r}); restore or delete the file"
        ) from error
    columns = {name: list(zip(*each, strict=True)) for name, each in rows.items()}
    return {
        name: Scores(np.array(steps), np.array(losses), ids) for name, (steps, losses, ids) in columns.items()
    }
