#!/bin/bash
# Trains on GPU nodes under PBS, a rank to a GPU, job after job until the run is done.
# It needs lockstep-cuda beside lockstep. That program has not yet run on a GPU: see docs/gpu.md.
#   qsub pbs-gpu.sh
#PBS -N lockstep
#PBS -S /bin/bash
#PBS -j oe
#PBS -r y

# ---- Edit from here. Paths are relative to the directory that you submit from.
# Nodes, cores per node, ranks per node and cores per rank.
#PBS -l select=2:ncpus=32:mpiprocs=4:ompthreads=8:ngpus=4
#PBS -l place=scatter:excl
#PBS -l walltime=12:00:00
##PBS -A PROJECT
##PBS -q QUEUE
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
input="inputs/gpt2-124m.ini"
run_dir="runs/gpt2-124m"
# ---- to here.

cd "$PBS_O_WORKDIR" || exit
source "$jobs/lib/pbs.sh" || exit
train_and_resubmit "$lockstep" "$input" "$run_dir" --gpu
