"""Which library PyTorch should multiply fp32 matrices with. As a program, prints each one's rate as JSON.

The default BLAS, MKL, is slow on processors that are not Intel's. PyTorch hands fp32 products to oneDNN
instead once it is allowed to round their inputs to bf16. oneDNN only takes up that offer on processors with
matrix units, so it is a candidate wherever its results prove to be fp32.
"""

import json
import time
from importlib.metadata import distributions

import torch

PRECISIONS = {"default BLAS": "ieee", "oneDNN": "bf16"}


def use(library: str) -> None:
    torch.backends.mkldnn.matmul.fp32_precision = PRECISIONS[library]


def rates() -> dict[str, float]:
    """The best FLOP/s over a linear layer's three products, for each library that computes them in fp32."""
    tokens, inputs, outputs = 1024, 768, 3072
    x, w, dy = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(tokens, outputs)
    operands = [(x, w.T), (dy, w), (dy.T, x)]
    exact = [a.double() @ b.double() for a, b in operands]
    best: dict[str, float] = {}
    for library in [*PRECISIONS] * 8:
        use(library)
        start = time.perf_counter()
        products = [a @ b for a, b in operands]
        flops = 6 * tokens * inputs * outputs / (time.perf_counter() - start)
        error = max((got - want).norm() / want.norm() for got, want in zip(products, exact, strict=True))
        if error < 1e-5:  # bf16 inputs would give 2e-3
            best[library] = max(best.get(library, 0), flops)
    return best


if __name__ == "__main__":
    peers = ("torch", "deepspeed", "transformers", "trl", "peft")
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name in peers}
    print(json.dumps({"flops": rates(), "versions": ", ".join(sorted(versions))}))
