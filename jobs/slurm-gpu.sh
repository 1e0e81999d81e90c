#!/bin/bash
# Trains on GPU nodes under Slurm, a rank to a GPU, job after job until the run is done.
# It needs lockstep-cuda beside lockstep. That program has not yet run on a GPU: see docs/gpu.md.
#   sbatch slurm-gpu.sh
#SBATCH --job-name=lockstep
#SBATCH --threads-per-core=1
#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Edit from here. Paths are relative to the directory that you submit from.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=4
#SBATCH --mem=0
#SBATCH --time=12:00:00
##SBATCH --account=PROJECT
##SBATCH --partition=PARTITION
export SLURM_MPI_TYPE=pmi2 # for MPICH and its relatives; pmix for Open MPI, cray_shasta on HPE Cray
# module load ...
lockstep="build/bin/lockstep"
jobs="jobs" # the folder that this script came from
input="inputs/gpt2-124m.ini"
run_dir="runs/gpt2-124m"
# ---- to here.

source "$jobs/lib/slurm.sh" || exit
train_and_resubmit "$lockstep" "$input" "$run_dir" --gpu
