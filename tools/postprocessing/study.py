"""The directory of a scaling study."""

import json
from dataclasses import dataclass
from pathlib import Path

from postprocessing.files import InputError, read_text, replace_file


@dataclass(frozen=True)
class Study:
    directory: Path
    kind: str  # strong or weak
    ranks: list[int]

    def job(self, ranks: int) -> Path:
        return self.directory / f"ranks-{ranks}.sh"

    def run(self, ranks: int) -> Path:
        return self.directory / f"ranks-{ranks}"

    def write(self) -> None:
        fields = {"kind": self.kind, "ranks": self.ranks}
        replace_file(self.directory / "study.json", (json.dumps(fields) + "\n").encode())


def read_study(directory: Path) -> Study:
    try:
        fields = json.loads(read_text(directory / "study.json"))
        return Study(directory, str(fields["kind"]), sorted(map(int, fields["ranks"])))
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{directory} has no readable study.json; give a directory that `lockstep-scaling jobs` wrote"
        ) from error
