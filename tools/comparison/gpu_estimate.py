"""List the kernels of a step in 16 bits on one GPU, with their bytes and FLOPs, and estimate its speed.

Nothing is measured. A kernel takes as long as its bytes or its FLOPs need at the given rates, and a gap.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

from comparison.workload import Workload, read_workload, visible_keys


class Kernel(NamedTuple):
    name: str  # as LOCKSTEP_PROFILE prints it
    calls: float  # in a micro-batch
    bytes: float  # of all those calls
    flops: float = 0


def product(calls: int, tokens: int, inputs: int, outputs: int) -> Iterator[Kernel]:
    for name in "forward", "input_gradient", "weight_gradient":
        moved = 2 * (tokens * (inputs + outputs) + inputs * outputs)
        yield Kernel(f"cublas::{name}", calls, calls * moved, calls * 2 * tokens * inputs * outputs)


def kv_width(shape: Workload) -> int:
    return shape.hidden // shape.heads * (shape.kv_heads or shape.heads)


def matrices(shape: Workload) -> list[tuple[int, int]]:
    """The inputs and outputs of each of a block's."""
    hidden, inner = shape.hidden, shape.ffn_hidden
    widening = [(hidden, inner)] * (1 if shape.family == "gpt" else 2)
    return [(hidden, hidden + 2 * kv_width(shape)), (hidden, hidden), (inner, hidden), *widening]


def kernels(shape: Workload, reproducible: bool) -> Iterator[Kernel]:
    is_gpt = shape.family == "gpt"
    layers, hidden, inner = shape.layers, shape.hidden, shape.ffn_hidden
    tokens = shape.micro_batch * shape.sequence
    widening = 1 if is_gpt else 2

    def passes(name: str, calls: int, *widths: int) -> Kernel:
        """Each call reads or writes a 16-bit matrix of each width."""
        return Kernel(name, calls, calls * 2 * tokens * sum(widths))

    for inputs, outputs in matrices(shape):
        yield from product(layers, tokens, inputs, outputs)
        if is_gpt:  # the bias's gradient
            yield Kernel("ops::sum_rows", 2 * layers, layers * 2 * tokens * outputs)
    chunks = -(-tokens // 4096)
    yield from product(chunks, tokens // chunks, hidden, shape.vocabulary)
    yield Kernel("ops::cross_entropy", chunks, 3 * 2 * tokens * shape.vocabulary)

    scores = layers * tokens * shape.heads * visible_keys(shape.sequence, None)
    flops = 4 * scores * hidden / shape.heads
    operands = layers * 4 * tokens * (hidden + kv_width(shape))
    yield Kernel("cudnn::attention::forward", layers, operands, flops)
    yield Kernel("cudnn::attention::backward", 3 * layers, 3 * operands, 2.5 * flops)
    if reproducible:
        yield Kernel("  its scores' gradients, kept", 0, 2 * 2 * scores)
    yield Kernel("ops::scale", 2 * layers, 2 * layers * 8 * tokens * shape.heads)
    if not is_gpt:
        yield passes("ops::rotate", 2 * layers, *[hidden + kv_width(shape)] * 2)

    # A block's norms run again in the backward pass.
    norms = 2 * layers + 1
    yield passes("ops::layer_norm::forward", 2 * norms - 1, hidden, hidden)
    yield passes("ops::layer_norm::backward_input", norms, *[hidden] * 4)
    yield passes("ops::layer_norm::backward_chunks", norms, hidden, hidden, hidden // 4)
    yield passes("ops::sum_rows", norms * (2 if is_gpt else 1), hidden // 8)
    yield passes("ops::matmul::activation", layers, *[inner] * (widening + 1))
    yield passes("ops::matmul::activation_backward", layers, *[inner] * 2 * (widening + 1))
    yield passes("ops::embed", 4 if is_gpt else 2, *[hidden] * 3)

    # A block's gradient has 16 bits and its sum 32; a table's have twice as many. One pass rounds, bounds
    # and adds a tensor's, and at last takes its norm. A step's first has no sum to read.
    in_blocks = layers * sum(inputs * outputs for inputs, outputs in matrices(shape))
    in_tables = shape.vocabulary * hidden * (1 if is_gpt else 2)
    share = shape.micro_batch / shape.global_batch
    tensors = layers * (12 if is_gpt else 7) + 3
    yield Kernel("ops::add_rounded", tensors, (10 - 4 * share) * (in_blocks + 2 * in_tables))
    yield Kernel("ops::update", share * tensors, share * 30 * (in_blocks + in_tables))


def decoding_kernels(shape: Workload, sequences: int) -> Iterator[Kernel]:
    """For one more token of each sequence, halfway through. The activations' bytes hardly count."""
    is_gpt = shape.family == "gpt"
    layers = shape.layers
    for inputs, outputs in matrices(shape):
        yield next(product(layers, sequences, inputs, outputs))
    yield next(product(1, sequences, shape.hidden, shape.vocabulary))
    cache = 2 * sequences * shape.sequence * kv_width(shape)
    yield Kernel("ops::cached_attention", 2 * layers, layers * cache)
    yield Kernel("norms, rotations and activations", layers * (3 if is_gpt else 4) + 2, 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are as --train.micro_batch=16."
    )
    parser.add_argument("input", help="a parameter file of the family gpt or llama")
    parser.add_argument("--products", type=float, default=660, help="TFLOP/s; the defaults are an H100's")
    parser.add_argument("--attention", type=float, default=420, help="TFLOP/s")
    parser.add_argument("--memory", type=float, default=2.6, help="TB/s")
    parser.add_argument("--gap", type=float, default=3, help="microseconds")
    parser.add_argument("--decode", type=int, metavar="N", help="list a decoding pass of N sequences")
    parser.add_argument("--launch", type=float, default=8, help="the host's microseconds for a launch")
    options, overrides = parser.parse_known_args()
    shape = read_workload(options.input, overrides)

    rows: dict[str, list[float]] = {}
    reproducible = "--train.reproducible=false" not in overrides
    listed = decoding_kernels(shape, options.decode) if options.decode else kernels(shape, reproducible)
    for name, calls, moved, flops in listed:
        rate = options.attention if name.startswith("cudnn") else options.products
        milliseconds = 1e-9 * max(moved / options.memory, flops / rate) + 1e-3 * calls * options.gap
        terms = [calls, moved / 1e9, flops / 1e9, milliseconds]
        rows[name] = [sum(pair) for pair in zip(rows.get(name, [0] * 4), terms, strict=True)]
    total = [sum(column) for column in zip(*rows.values(), strict=True)]
    title = "In a pass" if options.decode else "In a micro-batch"
    print(f"{title:36}{'calls':>8}{'GB':>10}{'GFLOP':>10}{'ms':>10}")
    for name, row in [*rows.items(), ("all", total)]:
        print(f"{name:36}{row[0]:8.0f}{row[1]:10.2f}{row[2]:10.0f}{row[3]:10.2f}")
    tokens = options.decode or shape.micro_batch * shape.sequence
    speed = float(f"{1e3 * tokens / total[3]:.3g}")
    print(f"\nEstimate: {speed:,.0f} tokens/s")
    if options.decode:
        print(f"Without a graph, the launches would take the host {1e-3 * total[0] * options.launch:.2f} ms.")
