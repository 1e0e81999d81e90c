# shellcheck shell=bash
# LSF: mpiexec starts a rank in each slot, and the job requeues itself under its own id.

# shellcheck source=chain.sh
source "${BASH_SOURCE[0]%/*}/chain.sh"
# shellcheck source=mpiexec.sh
source "${BASH_SOURCE[0]%/*}/mpiexec.sh"

chain_id=${LSB_JOBID:?submit this script with: bsub < SCRIPT}
if ((${LSB_JOBINDEX:-0} > 0)); then chain_id+="[$LSB_JOBINDEX]"; fi

launch() { exec_mpiexec "${LSB_DJOB_HOSTFILE:?}" "$@"; }

# No variable holds it, so it comes from the job script's own "#BSUB -W [HOURS:]MINUTES".
time_limit() {
  if [[ $(grep '^#BSUB' "$0") =~ [[:blank:]]-W[[:blank:]]+(([0-9]+):)?([0-9]+) ]]; then
    echo $((10#${BASH_REMATCH[2]:-0} * 3600 + 10#${BASH_REMATCH[3]} * 60))
  fi
}

# The time limit sends USR2; INT and TERM come from bkill.
was_cancelled() { was_terminated; }

resubmit() { brequeue "$chain_id"; }
