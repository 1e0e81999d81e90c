"""Quantities as the program's log writes them."""

import math


def count(value: float) -> str:
    for factor, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * factor:
            return f"{value / factor:.3g}{prefix}"
    return f"{value:.3g}"


def size_unit(size: float) -> tuple[int, str]:
    power = min(4, int(math.log(max(size, 1), 1024)))
    return 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]


def size(value: float) -> str:
    factor, unit = size_unit(value)
    return f"{value / factor:.{0 if value >= 100 * factor else 1}f} {unit}"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
