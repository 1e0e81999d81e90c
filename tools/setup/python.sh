# shellcheck shell=bash disable=SC2154  # setup.sh sets $cache
# Python for the checks and for the tools' tests. Building and training need none.

# provide_venv REQUIREMENT...: sets $venv to an environment in the cache that has them.
provide_venv() {
  venv=$cache/python-$(tr -c 'a-z0-9.\n' - <<<"$*")
  [[ ! -e $venv/complete ]] || ! "$venv/bin/python3" -c '' 2>/dev/null || return 0
  say "Installing $* into $venv"
  quietly python3 -m venv --clear "$venv" && quietly "$venv/bin/pip" install --retries 1 "$@" && touch "$venv/complete"
}

# Sets $python to one that can run lockstep-report: the user's, or the distribution's.
find_python() {
  for python in python3 /usr/bin/python3; do
    python=$(command -v "$python") && "$python" -c 'import sys, h5py, matplotlib; assert sys.version_info >= (3, 10)' \
      2>/dev/null && return
  done
  return 1
}

# The same, or it installs one: the distribution's packages with root, or else PyPI's.
provide_python() {
  find_python && return
  if have apt-get && as_root env apt-get --version &>/dev/null; then
    local packages=(python3-h5py python3-matplotlib)
    say "Installing ${packages[*]}"
    install_available system_apt && find_python && return
  fi
  have python3 && python3 -c 'import sys; assert sys.version_info >= (3, 10)' 2>/dev/null &&
    provide_venv h5py matplotlib && python=$venv/bin/python3
}
