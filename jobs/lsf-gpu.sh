#!/bin/bash
# Trains on POWER9 nodes with 4 GPUs under LSF, a rank to a GPU, job after job until the run is done.
# It needs lockstep-cuda beside lockstep. That program has not yet run on a GPU: see docs/gpu.md.
#   bsub < lsf-gpu.sh
#BSUB -J lockstep
#BSUB -o lockstep-%J.out
#BSUB -r
#BSUB -wa USR1

# ---- Edit from here. Paths are relative to the directory that you submit from.
# Ranks in all, ranks per node, the limit in HOURS:MINUTES, and the minutes of warning before it.
#BSUB -n 8
#BSUB -R "span[ptile=4]"
#BSUB -W 12:00
#BSUB -wt 2
#BSUB -x
#BSUB -gpu "num=4"
##BSUB -P PROJECT
##BSUB -q QUEUE
export OMP_NUM_THREADS=10 # cores per rank
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
input="inputs/gpt2-124m.ini"
run_dir="runs/gpt2-124m"
# ---- to here.

source "$jobs/lib/lsf.sh" || exit
train_and_resubmit "$lockstep" "$input" "$run_dir" --gpu
