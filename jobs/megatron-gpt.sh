#!/bin/bash
# GPT-2 124M in fp16, written as a Megatron-DeepSpeed job: `lockstep pretrain_gpt` stands where
# `python pretrain_gpt.py` would. Run it inside an allocation; run it again to resume.
#   STAGE=3 RANKS=8 jobs/megatron-gpt.sh [FLAGS...]
# Further flags replace those below, as the last of a repeated flag wins.
set -euo pipefail

# ---- Edit from here, or set these in the environment.
: "${LOCKSTEP:=build/bin/lockstep}"
: "${MPIEXEC:=mpiexec}"
: "${RANKS:=4}"
: "${STAGE:=2}"
: "${MICRO_BATCH:=2}"
: "${GLOBAL_BATCH:=64}" # not tied to the ranks, so that the run can go on in any allocation
: "${CORPUS:=data/corpus_text_document}"
: "${VOCAB:=gpt2/vocab.json}"
: "${MERGES:=gpt2/merges.txt}"
: "${SAVE:=runs/megatron-gpt}"
# ---- to here.

json='{
  "train_batch_size": '$GLOBAL_BATCH',
  "train_micro_batch_size_per_gpu": '$MICRO_BATCH',
  "steps_per_print": 100,
  "zero_optimization": {"stage": '$STAGE', "reduce_bucket_size": 5e8},
  "fp16": {"enabled": true, "initial_scale_power": 12}, // 4096
}'
# Named by its content, so that it replaces no file of yours.
config=$SAVE/deepspeed-$(cksum <<<"$json" | cut -d ' ' -f 1).json
mkdir -p -- "$SAVE"
printf '%s\n' "$json" >"$config"

model=(--num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024
  --max-position-embeddings 1024 --fp16 --checkpoint-activations)
data=(--data-path "$CORPUS" --vocab-file "$VOCAB" --merge-file "$MERGES" --split "949,50,1")
training=(--micro-batch-size "$MICRO_BATCH" --global-batch-size "$GLOBAL_BATCH" --train-iters 100000
  --lr 6e-4 --min-lr 6e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01 --weight-decay 0.1 --clip-grad 1)
output=(--save "$SAVE" --save-interval 5000 --log-interval 100 --eval-interval 1000 --eval-iters 10)
engine=(--deepspeed --deepspeed_config "$config" --zero-stage "$STAGE" --no-pipeline-parallel
  --distributed-backend nccl)

exec "$MPIEXEC" -n "$RANKS" "$LOCKSTEP" pretrain_gpt \
  "${model[@]}" "${data[@]}" "${training[@]}" "${output[@]}" "${engine[@]}" "$@"
