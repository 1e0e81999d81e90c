"""Time lockstep-report and lockstep-compare on made-up runs of a thousand and of a million steps."""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]


def write_run(run: Path, steps: int) -> None:
    """With as many digits as the program writes, and with ten jobs."""
    noise = random.Random(0)
    run.mkdir()
    with (run / "metrics.csv").open("w") as file:
        file.write("step,tokens,loss,lr,grad_norm,loss_scale,seconds,valid_loss,tokens_per_s\n")
        for step in range(1, steps + 1):
            loss = 2 + 9 / step**0.2
            rate = 3e-4 * (1.1 + math.cos(math.pi * step / steps))
            seconds = round(1 + noise.expovariate(50), 9)
            valid = f"{loss:.8g}" if step % 1000 == 0 else ""
            file.write(
                f"{step},{step << 19},{loss + noise.gauss(0, 0.03):.8g},{rate},"
                f"{noise.lognormvariate(0, 0.2):.8g},1,{seconds},{valid},{(1 << 19) / seconds}\n"
            )
    (run / "attempts.csv").write_text("first_step\n" + "".join(f"{n * steps // 10 + 1}\n" for n in range(10)))


def measure(tool: str, *arguments: str | Path) -> str:
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, TOOLS / tool, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{tool} failed")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss >> 10} MiB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| Steps | `metrics.csv` | `lockstep-report` | The page | `lockstep-compare` |\n|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for steps in (1000, 1000000):
            run, page = Path(scratch, str(steps)), Path(scratch, "page.html")
            write_run(run, steps)
            report, compare = (
                measure("lockstep-report", run, "-o", page),
                measure("lockstep-compare", run, run),
            )
            metrics_kib, page_kib = (file.stat().st_size >> 10 for file in (run / "metrics.csv", page))
            print(f"| {steps:,} | {metrics_kib:,} KiB | {report} | {page_kib} KiB | {compare} |")
