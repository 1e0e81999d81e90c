"""One rank of a run of TRL's SFTTrainer."""

import sys
import time
from typing import Any, TextIO

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback, TrainerControl, TrainerState
from trl import SFTConfig, SFTTrainer

from comparison.rank import Job, run_rank


class StepTimer(TrainerCallback):
    """Records each step, with the loading of its data, and stops the epoch after so many."""

    def __init__(self, metrics: TextIO, steps: int) -> None:
        self.metrics = metrics
        self.steps = steps
        self.start = time.perf_counter()

    def on_log(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            print(f"{logs['loss']},{time.perf_counter() - self.start}", file=self.metrics)
            control.should_training_stop = state.global_step >= self.steps
            self.start = time.perf_counter()


def train(job: Job, metrics: TextIO) -> dict[str, int]:
    lora, bf16 = job["lora"], job["precision"] == "bf16"
    dtype = torch.bfloat16 if lora and bf16 else torch.float32  # of the base; what is trained is in fp32
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, attn_implementation="sdpa")
    for weight in model.parameters():  # a mapped file's need not be aligned, which would slow every product
        weight.data = weight.data.clone()
    trainer = SFTTrainer(
        model,
        SFTConfig(**job["config"], bf16=bf16),
        train_dataset=Dataset.from_list(job["chats"]),
        callbacks=[StepTimer(metrics, job["steps"])],
        peft_config=LoraConfig(**lora, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
    )
    if job["compiled"]:
        for block in model.get_decoder().layers:  # the blocks share one compilation
            block.compile(dynamic=False)
    trainer.train()
    return {"steps_per_epoch": trainer.state.max_steps}


if __name__ == "__main__":
    # Where it is installed, the trainer would import it, and its memory would count against TRL.
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    run_rank(train)
