# shellcheck shell=bash
# What tools/quickstart, tools/test and .ci/run share. They source it from the top of the repository.
#
# Whatever is downloaded, or built for a dependency, goes under $cache and counts only once it is complete.

cache=$(realpath -m "${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}")

say() { printf '\n== %s\n' "$*" >&2; }
warn() { printf 'warning: %s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }

# The directory above the one that really holds a program.
home_of() { dirname "$(dirname "$(realpath "$(command -v "$1")")")"; }

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$1"; }

# Runs a command with its output in a log, whose end is shown if the command fails.
quietly() {
  local log=$cache/last-step.log
  "$@" >"$log" 2>&1 && return
  tail -n 15 "$log" >&2
  return 1
}

# Runs a command while no other set-up uses the cache. Some cluster file systems have no locks.
exclusively() {
  mkdir -p "$cache" || fail "cannot create $cache; set LOCKSTEP_CACHE to a directory that you can write"
  {
    local status=0
    flock --nonblock --conflict-exit-code 100 9 2>/dev/null || status=$?
    if ((status == 100)); then
      say "Waiting for another set-up that is using $cache"
      flock 9
    fi
    "$@"
  } 9>"$cache/lock"
}

# shellcheck source=tools/setup/packages.sh
source tools/setup/packages.sh
# shellcheck source=tools/setup/kokkos.sh
source tools/setup/kokkos.sh
# shellcheck source=tools/setup/arrow.sh
source tools/setup/arrow.sh
# shellcheck source=tools/setup/python.sh
source tools/setup/python.sh

# A login node has many cores, and other users.
cores=$(env -u OMP_NUM_THREADS nproc)
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$((cores < 16 ? cores : 16))}

# Left to itself, Open MPI refuses root, and more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

# What every build needs, by the names of packages.sh.
# shellcheck disable=SC2034
build_needs=(c++ cmake ninja ccache curl xz MPI HDF5 Boost fmt nlohmann_json ICU ZLIB LibArchive protozero hwy uring)

# Sets $cudnn_frontend to NVIDIA's header-only C++ interface of cuDNN, which it publishes in a Python package.
provide_cudnn_frontend() {
  local version=1.35.1
  cudnn_frontend=${CUDNN_FRONTEND_ROOT:-$cache/cudnn-frontend-$version}
  [[ ! -d $cudnn_frontend ]] || return 0
  local partial=$cache/cudnn-frontend-partial
  say "Fetching cuDNN's front end $version"
  rm -rf "$partial"
  quietly python3 -m pip download --no-deps --only-binary=:all: --retries 1 --timeout 10 --dest "$partial" \
    "nvidia-cudnn-frontend==$version" &&
    python3 -m zipfile -e "$partial"/*.whl "$partial/files" &&
    rm -rf "$partial/files/cudnn" && mv "$partial/files" "$cudnn_frontend" &&
    rm -rf "$partial"
}

# configure PRESET [CMAKE_OPTION...]: provides the Kokkos and the Arrow that the preset needs, and runs CMake.
configure() {
  local preset=$1 variant=openmp options=()
  shift
  case $preset in
    cuda) variant=cuda ;;
    sanitize) variant=serial ;;
  esac
  exclusively provide_kokkos "$variant"
  if [[ $variant == cuda ]] && exclusively provide_cudnn_frontend; then
    options+=("-DCUDNN_FRONTEND_ROOT=$cudnn_frontend")
  fi
  if [[ $variant != cuda && $* != *-DLOCKSTEP_ARROW=OFF* ]]; then
    exclusively provide_arrow
    options+=("-DLOCKSTEP_PYARROW=$pyarrow")
  fi
  if have ccache; then
    export CCACHE_BASEDIR=$PWD
    options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
  fi
  say "Building the $preset preset"
  cmake --preset "$preset" --log-level=NOTICE "-DKokkos_DIR=$kokkos_dir" "${options[@]}" "$@"
}
