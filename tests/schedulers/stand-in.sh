# shellcheck shell=bash
# What the stand-ins for LSF and PBS share. They follow the manuals as far as the job scripts need, and refuse
# any other option. Unlike the real ones, the first submission returns only when the queue is empty. Their state
# is in $SPOOL, where `starts` gets a line for each start of a job.

refuse() {
  echo "${0##*/}: $*" >&2
  exit 255
}

# read_directives PREFIX SCRIPT: sets `directives` to the words of those before the first command.
read_directives() {
  # shellcheck disable=SC2034
  mapfile -t directives < <(sed -n -e '/^[^#]/q' -e "s/^$1 //p" "$2" | xargs -r printf '%s\n')
}

# run_job ID SCRIPT RANKS: in a process group of its own, which stands for the job's processes.
run_job() {
  echo "$1" >>"$SPOOL/starts"
  (($(wc -l <"$SPOOL/starts") <= 20)) || refuse "the job loops"
  yes localhost | head -n "$3" >"$SPOOL/hosts"
  # shellcheck disable=SC2016
  setsid --wait env --default-signal bash -c 'echo $$ >"$SPOOL/group" && exec bash "$0"' "$2" </dev/null
}

signal_job() { kill "-$1" -- "-$(<"$SPOOL/group")"; }

# Succeeds once for each time that the flag was raised.
take_flag() { rm "$SPOOL/$1" 2>/dev/null; }
