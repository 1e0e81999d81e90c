"""lm-evaluation-harness on local files. As a program it is a contender, and prints its result as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

Result = dict[str, Any]

DEFINITIONS = Path(lm_eval.__file__).parent / "tasks"
OWN_FORMAT = {
    "output_type": "multiple_choice",
    "test_split": "test",
    "doc_to_text": "{{context}}",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
TRIAL_QUESTIONS = 16


class TimedModel(HFLM):
    seconds = 0.0

    def loglikelihood(self, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        results = super().loglikelihood(*arguments, **options)
        self.seconds = time.perf_counter() - start
        return results


def load(model: Path, precision: str = "fp32") -> TimedModel:
    return TimedModel(str(model), device="cpu", dtype={"fp32": "float32", "bf16": "bfloat16"}[precision])


def score(model: TimedModel, definition: Result, splits: dict[str, Path], **options: Any) -> Result:
    """`options` are simple_evaluate's."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {"data_files": {split: str(path) for split, path in splits.items()}, "cache_dir": scratch}
        local = {"task": "local", "dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
        (Path(scratch) / "local.yaml").write_text(json.dumps(definition | local))
        manager = TaskManager(include_path=scratch, include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=["local"], task_manager=manager, **options)
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    figures = found["results"]["local"]
    return {
        name.replace("acc", "accuracy"): figures[f"{name},none"]
        for name in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr")
        if f"{name},none" in figures
    } | {"logprobs": [[value for value, _ in sample["filtered_resps"]] for sample in samples]}


def main() -> None:
    """Takes MODEL PRECISION TASK BATCH..., and uses the batch size that is fastest on the first questions."""
    path, precision, task, *batches = sys.argv[1:]
    torch.set_flush_denormal(True)
    model = load(Path(path), precision)

    def run(batch: int, limit: int | None) -> Result:
        model.batch_size_per_gpu = batch
        result = score(model, OWN_FORMAT, {"test": Path(task)}, limit=limit)
        return result | {"seconds": model.seconds, "batch": batch}

    sizes = list(map(int, batches))
    run(sizes[0], 2)  # touches the weights
    best = min(sizes, key=lambda size: run(size, TRIAL_QUESTIONS)["seconds"]) if len(sizes) > 1 else sizes[0]
    print(json.dumps(run(best, None) | {"version": lm_eval.__version__}))


if __name__ == "__main__":
    main()
