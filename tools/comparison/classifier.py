"""Time inputs/cifar10.ini beside the same network under DeepSpeed and PyTorch, on 2 ranks of one core each.

The images are made up, and written in CIFAR-10's format: noise on a colour that depends on the label, so that
the losses show that every contender learns. A round launches each contender in turn; the result is the median
over the rounds.

Lockstep's time is all of its loop but the last save: with its first steps, the reading and normalising of
images, the losses of all ranks, and metrics.csv. A peer's is its median step after a warm-up. The peers get
images that are ready in memory with the channels last, fused Adam, tcmalloc and flushed denormals, and
neither combine their losses nor write them. All clip the gradient at 1.
"""

import argparse
import json
import random
import signal
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from comparison.benchmark import BUILD, processor_name
from comparison.launch import LaunchError, measure, physical_cores, pinned
from comparison.lockstep import Lockstep
from comparison.peers import Peers, install

INPUT = Path(__file__).resolve().parents[2] / "inputs/cifar10.ini"
RANKS = 2
GLOBAL_BATCH = 16
WARMUP_STEPS = 50
LOCKSTEP_STEPS = 5000
PEER_STEPS = 500
# Their ZeRO stages; PyTorch's DistributedDataParallel has none.
PEERS = {"deepspeed-0": 0, "deepspeed-1": 1, "deepspeed-2": 2, "pytorch-ddp": None}

# Seconds a step, and each step's loss.
Timing = tuple[float, list[float]]


def write_images(folder: Path, per_file: int = 1600) -> None:
    generator = random.Random(0)
    tints = [[generator.randrange(128) for _ in range(3)] for _ in range(10)]
    tables = [[bytes(level + byte // 2 for byte in range(256)) for level in tint] for tint in tints]
    for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
        with (folder / name).open("wb") as file:
            for label in generator.choices(range(10), k=per_file):
                file.write(bytes([label]))
                file.writelines(generator.randbytes(1024).translate(table) for table in tables[label])


def time_lockstep(lockstep: Lockstep, data: Path, run_dir: Path) -> Timing:
    train = [str(lockstep.build / "bin/lockstep"), "train", str(INPUT), f"--data.path={data}"]
    train += [f"--run.dir={run_dir}", f"--train.steps={LOCKSTEP_STEPS}", "--train.eval_every=0"]
    run = measure([lockstep.on_ranks(RANKS, 1, train)], {}, run_dir)
    seconds = sum(phase["mean"] for name, phase in run.summary["phases"].items() if name != "save")
    return seconds / LOCKSTEP_STEPS, run.losses


def time_peer(peers: Peers, stage: int | None, data: Path, run_dir: Path) -> Timing:
    run_dir.mkdir()
    job = {"ranks": RANKS, "stage": stage, "steps": PEER_STEPS, "data": str(data)}
    (run_dir / "job.json").write_text(json.dumps(job))
    train = [str(peers.python), "-m", "comparison.convnet_rank", str(run_dir)]
    commands = [[*pinned(peers.cores, 1, rank), *train, str(rank)] for rank in range(RANKS)]
    run = measure(commands, peers.environment | peers.allocator(lean=False), run_dir)
    return median(run.step_seconds[WARMUP_STEPS:]), run.losses


def print_table(timings: dict[str, list[Timing]]) -> None:
    seconds = {name: median(step for step, _ in runs) for name, runs in timings.items()}
    print("| Contender | ms a step | Samples/s | Lockstep's lead | Loss: first step, steps 401 to 500 |")
    print("|---|---|---|---|---|")
    for name, step in seconds.items():
        losses = timings[name][0][1]
        print(
            f"| {name} | {1e3 * step:.3f} | {GLOBAL_BATCH / step:.0f} | {step / seconds['lockstep']:.1f} "
            f"| {losses[0]:.2f}, {fmean(losses[400:500]):.3f} |"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all")
    add("--rounds", type=int, default=3, metavar="N", help="launches of each contender (default: 3)")
    add("--python", type=Path, help="a Python with torch and deepspeed (default: install one in ~/.cache)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    arguments = parser.parse_args()
    cores = physical_cores()[:RANKS]
    if len(cores) < RANKS or arguments.rounds < 1:
        parser.error(f"it takes {RANKS} cores, and at least one round")
    if not (arguments.build / "bin/lockstep").exists():
        parser.error(f"{arguments.build}/bin/lockstep is missing; run tools/test, or pass --build")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running contender is ended too
    timings: dict[str, list[Timing]] = {name: [] for name in ["lockstep", *arguments.peers]}
    try:
        lockstep = Lockstep(arguments.build, cores, "auto")
        peers = Peers(arguments.python or install(), cores, "auto")
        with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as scratch:
            data = Path(scratch)
            write_images(data)
            for number in range(1, arguments.rounds + 1):
                for name, runs in timings.items():
                    run_dir = data / f"{name}-{number}"
                    if name in PEERS:
                        runs.append(time_peer(peers, PEERS[name], data, run_dir))
                    else:
                        runs.append(time_lockstep(lockstep, data, run_dir))
                    print(f"round {number}, {name}: {1e3 * runs[-1][0]:.3f} ms a step", file=sys.stderr)
    except (LaunchError, OSError) as error:
        print(f"benchmark classifier: {error}", file=sys.stderr)
        return 1
    print(f"{RANKS} cores of {processor_name()}; {peers.about()['Peers']}\n")
    print_table(timings)
    return 0
