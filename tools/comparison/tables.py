"""A benchmark's results as Markdown."""

from collections.abc import Iterable, Iterator

from comparison.results import Results, Row, heats

MIB = 2**20
MEASURES = ("Llama-0.6B", "Granite-dense")  # of the other workloads in their suites
MEMORY_SUITES = ("memory", "sequence")  # their single step is not worth timing
Record = dict[str, str]  # a table's row, by column heading


def table(records: Iterable[Record]) -> str:
    """Leaves out the columns that are empty."""
    rows = list(records)
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, ["---"] * len(headings), *([row[heading] for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def identity(row: Row) -> Record:
    trial = row.trial
    return {
        "Workload": trial.name,
        "Ranks \N{MULTIPLICATION SIGN} threads": trial.layout,
        "Contender": trial.contender.name,
    }


def counterpart(peer: Row, heat: list[Row]) -> Row | None:
    """Lockstep at the peer's stage, recomputing if the peer does."""
    theirs = peer.trial.contender
    for row in of_program(heat, "lockstep"):
        ours = row.trial.contender
        if theirs.program != "lockstep" and (ours.stage, ours.recompute) == (theirs.stage, theirs.recompute):
            return row
    return None


def of_program(heat: list[Row], *programs: str) -> list[Row]:
    return [row for row in heat if row.trial.contender.program in programs]


def speed_records(results: Results, rows: list[Row]) -> Iterator[Record]:
    for heat in heats(rows):
        undropped = next((row for row in heat if not row.trial.contender.dropout), None)
        fp32 = next((row for row in heat if row.trial.contender.precision == "fp32"), None)
        for row in heat:
            gain = fp32.seconds / row.seconds if fp32 and row.trial.contender.precision != "fp32" else None
            ours = counterpart(row, heat)
            cost = row.seconds / undropped.seconds - 1 if undropped and row.trial.contender.dropout else None
            yield identity(row) | {
                "Step, s": f"{row.seconds:.3f}",
                "Tokens/s": f"{row.trial.workload.tokens_per_step / row.seconds:,.0f}",
                "Share of peak": f"{results.share_of_peak(row):.1%}",
                "MiB per rank": f"{row.peak_bytes / MIB:,.0f}",
                "Launch to step 1, s": f"{row.start_seconds:.2f}",
                "Lockstep's speed": f"{row.seconds / ours.seconds:.2f}" if ours else "",
                "Lockstep's memory": f"{ours.peak_bytes / row.peak_bytes:.2f}" if ours else "",
                "Cost of dropout": "" if cost is None else f"{cost:+.1%}",
                "Speed over fp32": "" if gain is None else f"{gain:.2f}",
            }


def best_against_best(rows: list[Row]) -> Iterator[str]:
    for heat in heats(rows):
        ours, peers = of_program(heat, "lockstep"), of_program(heat, "pytorch", "deepspeed")
        if not ours or not peers:
            continue
        fastest = min(ours, key=lambda row: row.seconds)
        ratios = []
        for program in ("pytorch", "deepspeed"):
            if rival := min(of_program(heat, program), key=lambda row: row.seconds, default=None):
                ratios.append(f"{rival.seconds / fastest.seconds:.2f} times {rival.trial.contender.name}")
        lean, lean_peer = (min(side, key=lambda row: row.peak_bytes) for side in (ours, peers))
        yield (
            f"- {fastest.trial.name}, {fastest.trial.layout}. "
            f"Fastest of each: {fastest.trial.contender.name} runs at {' and '.join(ratios)}. "
            f"Leanest: {lean.trial.contender.name} needs {lean.peak_bytes / lean_peer.peak_bytes:.2f} "
            f"of the memory of {lean_peer.trial.contender.name}."
        )


def bytes_beyond_state(row: Row) -> int:
    """Less 16 bytes a parameter, for an fp32 weight, a gradient and two moments. Any other copy counts."""
    return row.peak_bytes - 16 * int(row.runs[0].summary["parameters"])


def published_records(results: Results, rows: list[Row]) -> Iterator[Record]:
    plain = next((row for row in of_program(rows, "lockstep") if row.trial.name in MEASURES), None)
    for heat in heats(rows):
        for row in heat:
            share, ours = results.share_of_peak(row), counterpart(row, heat)
            beyond, planned = bytes_beyond_state(row), row.runs[0].summary.get("planned_peak_bytes")
            yield identity(row) | {
                "Step, s": f"{row.seconds:.2f}",
                "Share of peak": f"{share:.1%}",
                "Over the first's": f"{share / results.share_of_peak(plain):.2f}"
                if plain and planned
                else "",
                "Lockstep's speed": f"{row.seconds / ours.seconds:.2f}" if ours else "",
                "Peak, MiB": f"{row.peak_bytes / MIB:,.0f}",
                "Plan off by": f"{planned / row.peak_bytes - 1:+.1%}" if planned else "",
                "Beyond state, MiB": f"{beyond / MIB:,.0f}",
                "Lockstep's share of that": f"{bytes_beyond_state(ours) / beyond:.2f}" if ours else "",
            }


def memory_records(rows: list[Row]) -> Iterator[Record]:
    for previous, row in zip([rows[0], *rows], rows, strict=False):
        plan = row.runs[0].summary["memory"]
        parts = ("weights", "moments", "workspace", "planned")
        added = row.trial.workload.sequence - previous.trial.workload.sequence
        growth = f"{(row.peak_bytes - previous.peak_bytes) / added / 1024:.1f}" if added else ""
        yield {
            **identity(row),
            **{f"{part.capitalize()}, MiB": f"{plan[part] / MIB:,.0f}" for part in parts},
            "Measured, MiB": f"{row.peak_bytes / MIB:,.0f}",
            "KiB per added position": growth,
        }


def markdown(results: Results) -> str:
    samples = [f"{flops / 1e9:.0f}" for flops in sorted(results.peak_samples)]
    peak = (
        f"{results.peak / 1e9:.0f} GFLOP/s, the median of {len(samples)} from {samples[0]} to {samples[-1]}"
    )
    blocks = ["\n".join(f"- {key}: {value}" for key, value in (results.about | {"Peak": peak}).items())]
    for suite, rows in results.by_suite().items():
        timed_records = published_records if suite in ("published", "experts") else speed_records
        records = memory_records(rows) if suite in MEMORY_SUITES else timed_records(results, rows)
        blocks += [f"## {suite.capitalize()}", table(records)]
        if ratios := "\n".join(best_against_best(rows)):
            blocks += ["Lockstep's speed and memory are ratios to that row's, at the same stage.", ratios]
    if results.failures:
        blocks += ["## Failed", "\n".join(f"- {failure}" for failure in results.failures)]
    return "\n\n".join(blocks) + "\n"
