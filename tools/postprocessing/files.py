"""Reading and writing files that another program may be using."""

import os
from pathlib import Path


class InputError(Exception):
    """Its text names the place and the remedy."""


def read_text(path: Path, most_bytes: int = 1 << 24) -> str:
    if path.stat().st_size > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes >> 20} MiB, the limit for such a file")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def whole_lines(path: Path, most_bytes: int = 1 << 24) -> list[str]:
    """Of a file that may be absent, or in the middle of a line. After a crash its end can read as zeros."""
    lines = read_text(path, most_bytes).split("\n")[:-1] if path.exists() else []
    return [line for line in lines if "\0" not in line]


def replace_file(path: Path, content: bytes) -> None:
    """A browser that reloads the file never sees a part of it."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
