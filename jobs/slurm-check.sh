#!/bin/bash
# The first job to run on a new Slurm cluster. Give it the layout that you mean to train with.
#   sbatch slurm-check.sh
#SBATCH --job-name=lockstep-check
#SBATCH --threads-per-core=1

# ---- Edit from here. Paths are relative to the directory that you submit from.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=0
#SBATCH --time=0:10:00
##SBATCH --account=PROJECT
##SBATCH --partition=PARTITION
export SLURM_MPI_TYPE=pmi2 # for MPICH and its relatives; pmix for Open MPI, cray_shasta on HPE Cray
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
dir="runs" # on the file system that the runs will use
# ---- to here.

source "$jobs/lib/slurm.sh" || exit
mkdir -p -- "$dir" || exit
launch "$lockstep" check --dir "$dir"
