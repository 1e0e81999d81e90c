# shellcheck shell=bash
# PBS: mpiexec starts a rank for each line of the node file. Only operators may requeue a job, so it submits
# its own script as a new one.

# shellcheck source=chain.sh
source "${BASH_SOURCE[0]%/*}/chain.sh"
# shellcheck source=mpiexec.sh
source "${BASH_SOURCE[0]%/*}/mpiexec.sh"

chain_id=${LOCKSTEP_CHAIN:-${PBS_JOBID:?submit this script with qsub}}

# qstat breaks a long value into lines that begin with a tab.
pbs_job=
describe_job() { pbs_job=$(timeout 30 qstat -f "$PBS_JOBID") && pbs_job=${pbs_job//$'\n\t'/}; }
attribute() { sed -n "s/^ *$1 = //p" <<<"$pbs_job"; }
insist describe_job

# PBS gives no warning before the end, and no variable holds the limit.
pbs_limit=
if [[ $(attribute Resource_List.walltime) =~ ^([0-9]+):([0-9]+):([0-9]+) ]]; then
  pbs_limit=$((10#${BASH_REMATCH[1]} * 3600 + 10#${BASH_REMATCH[2]} * 60 + 10#${BASH_REMATCH[3]}))
else
  say "qstat does not tell this job's walltime; set run.walltime in the input, so that the run pauses in time" >&2
fi

launch() { exec_mpiexec "${PBS_NODEFILE:?}" "$@"; }

time_limit() { echo "$pbs_limit"; }

# qdel and the time limit both send TERM.
was_cancelled() { was_terminated && { [[ -z $pbs_limit ]] || ((SECONDS < pbs_limit)); }; }

# Sets `options` to those of this job's qsub, but for the ones that were about its start, and those that
# `resubmit` gives anew.
read_qsub_options() {
  local words option value
  options=()
  read -ra words <<<"$(attribute Submit_arguments)"
  set -- "${words[@]}"
  while [[ $1 == -[A-Za-z]* ]]; do
    option=${1:0:2} value=${1:2}
    shift
    if [[ $option == -[fGhIVXz] ]]; then
      if [[ $option == -V ]]; then options+=(-V); fi
      continue
    fi
    if [[ -z $value ]]; then value=$1 && shift; fi
    # qstat shows no quotes. Only the script's name follows the last option.
    while [[ $1 != -[A-Za-z]* && " $*" == *' -'[A-Za-z]* ]]; do value+=" $1" && shift; done
    case $option in
      -a | -v) value= ;;
      -l) value=$(without walltime= "$value") ;;
      -W) value=$(without 'depend=|block=|after|before|on:' "$value") ;;
    esac
    if [[ -n $value ]]; then options+=("$option" "$value"); fi
  done
}

# without PATTERN LIST: the comma-separated list, less the items that begin so.
without() { tr , '\n' <<<"$2" | grep -Ev "^($1)" | paste -sd ,; }

# Of the variables that the job was given, by -v or -V, there or in the script. qsub takes their values from
# the environment, so none needs quoting.
variable_names() {
  local name
  attribute Variable_List | tr , '\n' | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p' | while read -r name; do
    if [[ $name != PBS_* && $name != LOCKSTEP_CHAIN ]] && printenv "$name" >/dev/null; then printf ',%s' "$name"; fi
  done
}

resubmit() {
  if [[ -v PBS_ARRAY_INDEX ]]; then
    say "a member of a job array cannot submit itself alone" >&2
    return 1
  fi
  # Without its options, the next job might train something else.
  [[ -n $pbs_job ]] || describe_job || return
  local options
  read_qsub_options
  if [[ -n $pbs_limit ]]; then options+=(-l "walltime=$(attribute Resource_List.walltime)"); fi
  qsub "${options[@]}" -v "LOCKSTEP_CHAIN=$chain_id$(variable_names)" -W "depend=afterany:$PBS_JOBID" "$0"
}
