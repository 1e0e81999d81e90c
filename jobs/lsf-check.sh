#!/bin/bash
# The first job to run on a new LSF cluster. Give it the layout that you mean to train with.
#   bsub < lsf-check.sh
#BSUB -J lockstep-check
#BSUB -o lockstep-check-%J.out

# ---- Edit from here. Paths are relative to the directory that you submit from.
# Ranks in all, ranks per node, the limit in HOURS:MINUTES.
#BSUB -n 8
#BSUB -R "span[ptile=4]"
#BSUB -W 0:10
#BSUB -x
##BSUB -P PROJECT
##BSUB -q QUEUE
export OMP_NUM_THREADS=16 # cores per rank
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
dir="runs" # on the file system that the runs will use
# ---- to here.

source "$jobs/lib/lsf.sh" || exit
mkdir -p -- "$dir" || exit
launch "$lockstep" check --dir "$dir"
