# shellcheck shell=bash
# PBS: mpiexec starts a rank for each line of the node file. Only operators may requeue a job, so it submits
# its own script as a new one.

# shellcheck source=chain.sh
source "${BASH_SOURCE[0]%/*}/chain.sh"
# shellcheck source=mpiexec.sh
source "${BASH_SOURCE[0]%/*}/mpiexec.sh"

chain_id=${LOCKSTEP_CHAIN:-${PBS_JOBID:?submit this script with qsub}}

# PBS gives no warning before the end, and no variable holds the limit.
pbs_limit=
if [[ $(timeout 30 qstat -f "$PBS_JOBID") =~ Resource_List\.walltime\ =\ ([0-9]+):([0-9]+):([0-9]+) ]]; then
  pbs_limit=$((10#${BASH_REMATCH[1]} * 3600 + 10#${BASH_REMATCH[2]} * 60 + 10#${BASH_REMATCH[3]}))
else
  say "qstat does not tell this job's walltime; set run.walltime in the input, so that the run pauses in time" >&2
fi

launch() { exec_mpiexec "${PBS_NODEFILE:?}" "$@"; }

time_limit() { echo "$pbs_limit"; }

# qdel and the time limit both send TERM.
was_cancelled() { was_terminated && { [[ -z $pbs_limit ]] || ((SECONDS < pbs_limit)); }; }

resubmit() {
  local limit=()
  if [[ -n $pbs_limit ]]; then limit=(-l "walltime=$(as_clock "$pbs_limit")"); fi
  qsub -W "depend=afterany:$PBS_JOBID" -v "LOCKSTEP_CHAIN=$chain_id" "${limit[@]}" "$0"
}
