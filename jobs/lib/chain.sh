# shellcheck shell=bash
# One attempt at a run, and the decision whether another follows. The file for each scheduler defines:
#
#   chain_id        a variable: the same in all attempts that come from one submission
#   launch CMD...   replaces the shell with the launcher that starts CMD on all ranks
#   time_limit      prints the job's limit in seconds, or nothing if the program finds it out itself
#   was_cancelled   succeeds if someone is ending the job before its time
#   resubmit        queues the next attempt, if it can without the faulty_nodes; it may end this one at once

# How often a job is tried again after it died without having saved a newer checkpoint.
: "${retries:=3}"
# Seconds before asking a scheduler again that did not answer.
: "${patience:=10}"

terminated=false
was_terminated() { $terminated; } # whether this script received TERM or INT

say() { printf 'job: %s\n' "$*"; }

# train_and_resubmit PROGRAM INPUT RUN_DIR [OPTION...]
train_and_resubmit() {
  local run_dir=$3 unit=step saved="the newest checkpoint is of step" count_saved=saved_step
  attempt_and_resubmit "$1" train "$2" "--run.dir=$3" "${@:4}"
}

# generate_and_resubmit PROGRAM MODEL PROMPTS OUTPUT [OPTION...]
generate_and_resubmit() {
  local run_dir unit=row saved="the output ends with row" count_saved=saved_rows
  run_dir=$(realpath -m -- "$4").progress || return 2
  attempt_and_resubmit "$1" generate "$2" "--prompts=$3" "--output=$4" "${@:5}"
}

# attempt_and_resubmit PROGRAM COMMAND ARGUMENT...: the command keeps its status in $run_dir, from which
# $count_saved tells its step, or its row.
attempt_and_resubmit() {
  local program=$1 tally=$run_dir/attempts-${chain_id:?}
  shift
  if ! command -v -- "$program" >/dev/null; then
    say "cannot run $program from $PWD; set lockstep= at the top of the job script" >&2
    return 2
  fi
  mkdir -p -- "$run_dir" || return 2

  # Counted beforehand: when this node fails, it is the scheduler that starts the script again. Only a step that
  # the chain has not reached before starts the count anew, since a damaged checkpoint sets a run back.
  local first_step furthest=-1 attempt=0 progressed=0
  first_step=$("$count_saved" "$run_dir")
  if [[ -f $tally && $(<"$tally") =~ ^([0-9]+)\ ([0-9]+)\ ([01])$ ]]; then
    furthest=${BASH_REMATCH[1]} attempt=${BASH_REMATCH[2]} progressed=${BASH_REMATCH[3]}
  fi
  local is_first=$((furthest < 0))
  if ((first_step > furthest)); then furthest=$first_step attempt=0 progressed=$((!is_first)); fi
  # A permission is for the change that the chain was submitted with, and not for any while it runs.
  if ((progressed)) && [[ $1 == train ]]; then set -- "$@" --run.allow_changes=; fi
  if ((++attempt > retries + 1)); then
    end_chain 1 "the job died $((attempt - 1)) times without getting past $unit $furthest"
    return
  fi
  echo "$furthest $attempt $progressed" >"$tally" || return 2

  local limit old_status old_metrics old_reference old_rollbacks old_faults code=0
  limit=$(time_limit)
  if [[ -n $limit ]]; then limit=$((limit > SECONDS ? limit - SECONDS : 0)); fi
  export LOCKSTEP_TIME_LIMIT=$limit
  old_status=$(stamp "$run_dir/status") old_metrics=$(stamp "$run_dir/metrics.csv")
  old_reference=$(stamp "$run_dir/reference.logp") old_rollbacks=$(rollbacks_in "$run_dir")
  old_faults=$(stamp "$run_dir/faulty-nodes")
  rm -f -- "$run_dir/hung"
  launch_and_wait "$program" "$@" || code=$?

  # A launcher's exit status means little after a signal, so the status file decides, if this attempt wrote it.
  local status=untouched trained=false last_step
  if [[ $(stamp "$run_dir/status") != "$old_status" ]]; then status=$(<"$run_dir/status"); fi
  if [[ $(stamp "$run_dir/metrics.csv") != "$old_metrics" ]]; then trained=true; fi
  last_step=$("$count_saved" "$run_dir")
  # The checkpoints that were there before the chain do not count.
  if ((is_first && last_step < furthest)); then
    furthest=-1
    rm -f -- "$tally"
  fi
  # Going back from a loss spike is progress too, and the steps count from there.
  if (($(rollbacks_in "$run_dir") > old_rollbacks)); then
    first_step=-1 furthest=-1
    echo "$last_step 0 1" >"$tally"
  fi
  # An audit that names a node sets the run back, and the tries count on until it gets past that step.
  local trouble="the job died"
  if [[ $status == failed && $(stamp "$run_dir/faulty-nodes") != "$old_faults" ]]; then
    status=running furthest=$last_step trouble="an audit found a faulty node"
    echo "$furthest $attempt $progressed" >"$tally"
  fi
  # When all ranks fail alike they exit with 1, and would again. Anything else, and a hang, is one node's trouble.
  if [[ $status == failed && (-e $run_dir/hung || $code != [12]) ]]; then status=running; fi

  if ((code == 2)) && [[ $status != paused ]]; then
    end_chain 2 "the program refused its input; see its message"
  elif [[ $status == finished || $status == stopped ]]; then
    end_chain 0 "the run is $status at $unit $last_step"
  elif [[ $status != paused && $status != running && $status != untouched ]]; then
    end_chain 1 "the run has $status; see the program's message"
  elif was_cancelled; then
    end_chain 0 "the job was cancelled; $saved $last_step"
  elif [[ $status == untouched ]] && ((code == 0)); then
    end_chain 0 "nothing was trained"
  elif [[ $status == paused && $last_step == 0 && $(stamp "$run_dir/reference.logp") != "$old_reference" ]]; then
    rm -f -- "$tally" # progress, although there is no step to show for it
    continue_chain "the run is paused amid the reference's pass over the data"
  elif [[ $status == paused ]] && $trained && ((last_step == first_step)); then
    end_chain 1 "the run paused without saving anything past $unit $first_step; see the program's message"
  elif ((last_step <= furthest && attempt > retries)); then
    end_chain 1 "the job died $attempt times without getting past $unit $furthest"
  elif [[ $status == paused ]]; then
    continue_chain "the run is paused at $unit $last_step"
  elif [[ $status == untouched ]]; then
    continue_chain "the launch failed with status $code before the run began"
  else
    continue_chain "$trouble; $saved $last_step"
  fi
}

# end_chain EXIT_STATUS REASON
end_chain() {
  say "$2. Not resubmitting."
  rm -f -- "$tally"
  return "$1"
}

continue_chain() {
  say "$1. Resubmitting."
  insist resubmit || end_chain 1 "the scheduler refused; submit the job again to go on"
}

# insist COMMAND...: a busy scheduler often answers at the second try.
insist() { "$@" || { sleep "$patience" && "$@"; } || { sleep "$patience" && "$@"; }; }

# Any signal to this script reaches the launcher as USR1, the only one that all launchers pass on: srun answers
# TERM by killing the ranks, and MPICH's mpiexec dies of USR2, HUP and XCPU, which may go to the whole job.
launch_and_wait() {
  local launcher code
  trap 'kill -USR1 $! 2>/dev/null' USR1 USR2 HUP XCPU
  trap 'terminated=true; kill -USR1 $! 2>/dev/null' TERM INT
  (
    trap '' USR1 USR2 HUP XCPU
    launch "$@"
  ) &
  launcher=$!
  # A trap interrupts `wait`.
  while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
  wait "$launcher"
  code=$?
  trap '' USR1 USR2 HUP XCPU
  trap 'terminated=true' TERM INT
  return "$code"
}

# The step of the newest checkpoint in a run directory, or 0.
saved_step() {
  local file step=0
  for file in "$1"/checkpoints/step-*.h5; do
    if [[ $file =~ step-([0-9]+)\.h5$ ]] && ((10#${BASH_REMATCH[1]} > step)); then
      step=$((10#${BASH_REMATCH[1]}))
    fi
  done
  echo "$step"
}

rollbacks_in() { if [[ -f $1/summary.json ]]; then grep -c '"skipped_samples":' -- "$1/summary.json"; else echo 0; fi; }

# Those that audits have named, with commas between them.
faulty_nodes() {
  [[ ! -f $run_dir/faulty-nodes ]] ||
    LC_ALL=C sed $'s/^\xef\xbb\xbf//; s/#.*//; s/[[:space:],]\\+/\\n/g' -- "$run_dir/faulty-nodes" |
    grep -Ex '[[:alnum:]][[:alnum:]._-]*' | paste -sd ,
}

# The rows that `generate --output` has written.
saved_rows() { if [[ -f $1/checksums ]]; then wc -l <"$1/checksums"; else echo 0; fi; }

# Changes whenever the file is written or replaced.
stamp() { stat --format='%i %y' -- "$1" 2>/dev/null; }
