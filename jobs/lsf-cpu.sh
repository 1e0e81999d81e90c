#!/bin/bash
# Trains on CPU nodes under LSF, job after job until the run is done.
#   bsub < lsf-cpu.sh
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
##BSUB -P PROJECT
##BSUB -q QUEUE
export OMP_NUM_THREADS=16 # cores per rank
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
input="inputs/gpt2-124m.ini"
run_dir="runs/gpt2-124m"
# ---- to here.

source "$jobs/lib/lsf.sh" || exit
train_and_resubmit "$lockstep" "$input" "$run_dir"
