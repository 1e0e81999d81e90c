# shellcheck shell=bash
# Slurm: srun starts the ranks, and the job requeues itself under its own id.

# shellcheck source=chain.sh
source "${BASH_SOURCE[0]%/*}/chain.sh"

chain_id=${SLURM_JOB_ID:?submit this script with sbatch}

launch() {
  local cores=${SLURM_CPUS_PER_TASK:-${OMP_NUM_THREADS:-1}}
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cores}
  # It may have come from the shell that submitted the job.
  if [[ $OMP_NUM_THREADS != "$cores" ]]; then
    say "OMP_NUM_THREADS is $OMP_NUM_THREADS, where a rank has $cores cores; unset it for a thread on each" >&2
  fi
  # Where Slurm cannot bind the ranks, all of them would bind their threads to the same cores.
  if [[ $(scontrol show config | grep '^TaskPlugin ') == *affinity* ]]; then
    export OMP_PLACES=${OMP_PLACES:-cores} OMP_PROC_BIND=${OMP_PROC_BIND:-close}
  fi
  # Some versions of srun do not inherit --cpus-per-task from sbatch. When a rank dies, the program ends the job
  # at once if it can, and --wait if not; --kill-on-bad-exit would hold both up for Slurm's KillWait.
  # For a program that some node cannot find, srun would exit with 2, as for bad input; sh makes that 127.
  exec srun --cpus-per-task="$cores" --cpu-bind=cores --kill-on-bad-exit=0 --wait=10 sh -c 'exec "$@"' sh "$@"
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

# Only a pending job can be changed. By then Slurm is sending this script TERM, which the subshell outlives, and it
# starts the job again only when the script has ended.
resubmit() (
  trap '' TERM
  # The bare id of an array's last member would name the whole array.
  local id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "$id" || return
  restore_range "$id" || say "Slurm may keep the next job at $SLURM_JOB_NUM_NODES nodes or more" >&2
  exclude_faulty_nodes "$id"
)

exclude_faulty_nodes() {
  local faulty excluded
  faulty=$(faulty_nodes)
  [[ -n $faulty ]] || return 0
  if excluded=$(squeue --noheader --jobs="$1" --format=%x) && excluded=${excluded#'(null)'} &&
    scontrol update JobId="$1" ExcNodeList="${excluded:+$excluded,}$faulty"; then
    say "the next job leaves out $faulty"
  else
    say "Slurm does not let the next job leave out $faulty; the program will refuse to train there" >&2
  fi
}

# A requeued job asks for as many tasks as it last had, so a range of nodes could only ever grow. Slurm does not
# show the range of a job that has started, so it is read from the script.
restore_range() {
  [[ $(<"$0") =~ $'\n'#SBATCH\ +--nodes=([0-9]+)-([0-9]+) && -n ${SLURM_NTASKS_PER_NODE:-} ]] || return 0
  local least=${BASH_REMATCH[1]} most=${BASH_REMATCH[2]}
  ((least < SLURM_JOB_NUM_NODES && SLURM_JOB_NUM_NODES <= most)) || return 0
  scontrol update JobId="$1" NumTasks=$((least * SLURM_NTASKS_PER_NODE))
}
