# shellcheck shell=bash
# Slurm: srun starts the ranks, and the job requeues itself under its own id.

# shellcheck source=chain.sh
source "${BASH_SOURCE[0]%/*}/chain.sh"

chain_id=${SLURM_JOB_ID:?submit this script with sbatch}

launch() {
  export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
  # Where Slurm cannot bind the ranks, all of them would bind their threads to the same cores.
  if [[ $(scontrol show config | grep '^TaskPlugin ') == *affinity* ]]; then
    export OMP_PLACES=${OMP_PLACES:-cores} OMP_PROC_BIND=${OMP_PROC_BIND:-close}
  fi
  # Some versions of srun do not inherit --cpus-per-task from sbatch. When a rank dies, the program ends the job
  # at once if it can, and --wait if not; --kill-on-bad-exit would hold both up for Slurm's KillWait.
  exec srun --cpus-per-task="$OMP_NUM_THREADS" --cpu-bind=cores --kill-on-bad-exit=0 --wait=10 "$@"
}

time_limit() { :; }

# The controller knows before any signal arrives. It must be asked, since it would requeue a cancelled job too.
was_cancelled() {
  local id state reason
  while read -r id state reason; do
    if [[ $id == "$SLURM_JOB_ID" ]]; then
      [[ $state != RUNNING && $reason != TimeLimit ]]
      return
    fi
  done < <(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format='%A %T %r')
  was_terminated
}

resubmit() {
  # The bare id of an array's last member would name the whole array.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
}
