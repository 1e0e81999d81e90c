#!/bin/bash
# The first job to run on a new PBS cluster. Give it the layout that you mean to train with.
#   qsub pbs-check.sh
#PBS -N lockstep-check
#PBS -S /bin/bash
#PBS -j oe

# ---- Edit from here. Paths are relative to the directory that you submit from.
# Nodes, cores per node, ranks per node and cores per rank.
#PBS -l select=2:ncpus=64:mpiprocs=4:ompthreads=16
#PBS -l place=scatter:excl
#PBS -l walltime=0:10:00
##PBS -A PROJECT
##PBS -q QUEUE
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
dir="runs" # on the file system that the runs will use
# ---- to here.

cd "$PBS_O_WORKDIR" || exit
source "$jobs/lib/pbs.sh" || exit
mkdir -p -- "$dir" || exit
launch "$lockstep" check --dir "$dir"
