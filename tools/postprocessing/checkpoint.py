"""Where two checkpoints differ. Every element is read, a piece at a time."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from postprocessing.files import InputError
from postprocessing.settings import Settings, parse_settings

FORMAT_VERSION = 2
PIECE_ELEMENTS = 1 << 21
# The attributes that say how a state came about, and are no part of it.
HISTORY = {"format", "format_version", "input", "kernels", "data_fingerprint"}

# Locks fail on some parallel file systems, and a checkpoint never changes once it has its name.
os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")


@dataclass(frozen=True)
class Header:
    path: Path
    step: int
    counters: dict[str, float]
    settings: Settings  # with the kernels and the data's fingerprint
    checksums: dict[str, int]  # by tensor, with the frozen ones
    frozen: frozenset[str]
    base_name: str  # of the file that has those

    def file_of(self, tensor: str) -> Path:
        if tensor not in self.frozen:
            return self.path
        for folder in (self.path.parent, self.path.resolve().parent):
            if (folder / self.base_name).exists():
                return folder / self.base_name
        raise InputError(f"{self.path} needs the frozen tensors in {self.base_name}; put that beside it")


@dataclass(frozen=True)
class TensorDifference:
    tensor: str
    elements: int
    differing: int
    largest: float  # absolute
    relative: float  # |a - b| / max(|a|, |b|), in the Euclidean norm


@dataclass(frozen=True)
class CheckpointDifferences:
    steps: tuple[int, int]
    compared: int  # tensors
    counters: dict[str, tuple[float, float]]
    unmatched: dict[str, str]  # tensors that cannot be compared, and why
    tensors: list[TensorDifference]  # the largest relative difference first

    def are_none(self) -> bool:
        return not (self.counters or self.unmatched or self.tensors)


def is_hdf5(path: Path) -> bool:
    return path.is_file() and (".h5" in path.suffixes or bool(h5py.is_hdf5(path)))


def text_of(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {path} ({error}); `lockstep inspect` looks for damage") from error


def read_header(path: Path) -> Header:
    with blaming(path), h5py.File(path, "r") as file:
        attributes = dict(file.attrs)
        if text_of(attributes.get("format", "")) == "lockstep base":
            raise InputError(f"{path} holds only the frozen tensors of a run; name one of its checkpoints")
        if text_of(attributes.get("format", "")) != "lockstep checkpoint":
            raise InputError(f"{path} is an HDF5 file, but not a Lockstep checkpoint")
        if attributes["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {attributes['format_version']}; use a newer Lockstep"
            )
        settings = parse_settings(
            text_of(attributes["input"] if "input" in attributes else file["input"][()])
        )
        settings |= {name: text_of(attributes[name]) for name in ("kernels", "data_fingerprint")}
        counters = {
            name: value.item()
            for name, value in attributes.items()
            if name not in HISTORY and isinstance(value, np.number)
        }
        tensors = text_of(file["tensors"][()]).splitlines()
        checksums = dict(zip(tensors, file["checksums"][()].tolist(), strict=True))
        frozen, base_name = {}, ""
        if "base" in file:
            manifest = map(str.split, text_of(file["base"][()]).splitlines())
            frozen = {tensor: int(checksum, 16) for tensor, _, checksum in manifest}
            base_name = f"base-{file['base'].attrs['checksum']:016x}.h5"
        step = int(attributes["step"])
        return Header(path, step, counters, settings, checksums | frozen, frozenset(frozen), base_name)


def pieces(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array, each of at most PIECE_ELEMENTS."""
    row = math.prod(shape[1:])
    if not shape:
        yield ()
    elif row > PIECE_ELEMENTS:
        yield from ((first, *rest) for first in range(shape[0]) for rest in pieces(shape[1:]))
    else:
        rows = PIECE_ELEMENTS // max(row, 1)
        yield from ((slice(first, first + rows),) for first in range(0, shape[0], rows))


def compare_tensor(name: str, a: Any, b: Any) -> TensorDifference | None:
    """Bits are compared, so -0 differs from 0, and a NaN equals itself."""
    differing = 0
    largest = 0.0
    squares = np.zeros(3)  # of a - b, a and b
    with np.errstate(all="ignore"):
        for piece in pieces(a.shape):
            x, y = (np.asarray(each[piece], np.float32).ravel() for each in (a, b))
            differs = x.view(np.uint32) != y.view(np.uint32)
            gaps = np.nan_to_num(x[differs].astype(np.float64) - y[differs], nan=np.inf, posinf=np.inf)
            differing += len(gaps)
            largest = max(largest, float(np.abs(gaps).max(initial=0)))
            squares += [np.einsum("i,i", each, each, dtype=np.float64) for each in (gaps, x, y)]
        relative = float(np.sqrt(squares[0] / squares[1:].max())) if largest > 0 else 0.0
    if differing == 0:
        return None
    return TensorDifference(
        name, int(a.size), differing, largest, math.inf if math.isnan(relative) else relative
    )


def compare_checkpoints(a: Header, b: Header) -> CheckpointDifferences:
    values = {name: (a.counters[name], b.counters[name]) for name in a.counters if name in b.counters}
    unmatched = {name: "only in A" for name in a.checksums if name not in b.checksums}
    unmatched |= {name: "only in B" for name in b.checksums if name not in a.checksums}
    tensors = []
    with blaming(f"{a.path} or {b.path}"), ExitStack() as stack:
        opened = functools.cache(lambda path: stack.enter_context(h5py.File(path, "r")))
        for name in a.checksums:
            if name in unmatched:
                continue
            in_a, in_b = (opened(each.file_of(name))[name] for each in (a, b))
            if in_a.shape != in_b.shape:
                unmatched[name] = f"{list(in_a.shape)} in A, {list(in_b.shape)} in B"
            elif difference := compare_tensor(name, in_a, in_b):
                tensors.append(difference)
    return CheckpointDifferences(
        (a.step, b.step),
        len(a.checksums.keys() - unmatched.keys()),
        {name: pair for name, pair in values.items() if pair[0] != pair[1]},
        unmatched,
        sorted(tensors, key=lambda each: -each.relative),
    )
