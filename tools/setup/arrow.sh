# shellcheck shell=bash disable=SC2154  # setup.sh sets $cache
# Provides Apache Arrow, which few distributions have. Its makers publish the C++ libraries and their headers in the
# Python package pyarrow.

pyarrow_release=27.0.0

# The distribution's pip may have been unpacked without root.
run_pip() { PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$user_prefix/usr/lib/python3/dist-packages python3 -m pip "$@"; }

# fetch_pyarrow DIRECTORY. The libraries are the same for every version of Python.
fetch_pyarrow() {
  local partial=$1.partial
  rm -rf "$partial"
  quietly run_pip download --no-deps --only-binary=:all: --python-version 3.13 --retries 1 --timeout 10 \
    --dest "$partial" "pyarrow==$pyarrow_release" &&
    python3 -m zipfile -e "$partial"/*.whl "$partial/files" &&
    mkdir "$partial/kept" &&
    mv "$partial"/files/pyarrow/{include,libarrow.so.*,libparquet.so.*} "$partial"/files/*.dist-info/licenses/* \
      "$partial/kept" &&
    mv "$partial/kept" "$1"
  rm -rf "$partial"
  [[ -d $1 ]]
}

# Sets $pyarrow to the directory for LOCKSTEP_PYARROW, or to nothing if an Arrow is installed or none can be had.
provide_arrow() {
  local missing
  pyarrow=${LOCKSTEP_PYARROW:-$cache/pyarrow-$pyarrow_release-$(uname -m)}
  # CMake takes an installed Arrow even so.
  [[ ! -d $pyarrow ]] || return 0
  [[ -z ${LOCKSTEP_PYARROW:-} ]] || fail "LOCKSTEP_PYARROW is $pyarrow, which is no directory; give pyarrow's folder"
  find_missing Arrow
  if ((${#missing[@]} > 0)); then
    say "Arrow: fetching the libraries in pyarrow $pyarrow_release"
    provide pip
    fetch_pyarrow "$pyarrow" && return
    warn "going on without Apache Arrow, so Parquet and CSV files will be refused; see docs/install.md"
  fi
  pyarrow=
}
