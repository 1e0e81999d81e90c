# shellcheck shell=bash disable=SC2154  # setup.sh sets $cache
# Fresh Debian systems in directories, for testing an installation or another toolchain. They take root.

PATH=$PATH:/usr/sbin:/sbin
# Entries OUTSIDE:INSIDE of the directories that in_root shares with the system.
shared_directories=()

# Prints the mirror and the release of the Debian that this machine installs from.
debian_source() {
  distribution_source_lines | awk '/debian-archive-keyring/ && $NF == "main" { print $(NF - 2), $(NF - 1); exit }'
}

# make_root DIRECTORY [RELEASE]: the least Debian that has apt, by default of this machine's release.
make_root() {
  local root=$1 mirror release
  ((EUID == 0)) || fail "a fresh system is made by debootstrap and entered by chroot; run this as root"
  exclusively provide debootstrap
  read -r mirror release < <(debian_source) || fail "this machine installs from no Debian mirror"
  release=${2:-$release}
  local pristine=$cache/roots/$release.pristine
  if [[ ! -d $pristine ]]; then
    say "Bootstrapping Debian $release"
    rm -rf --one-file-system "$pristine.partial" && mkdir -p "$pristine.partial"
    # What it mounts goes away with the namespace, also when it is interrupted.
    quietly unshare --mount debootstrap --variant=minbase "$release" "$pristine.partial" "$mirror" ||
      fail "debootstrap failed; its message is above"
    rm -f "$pristine.partial"/var/cache/apt/archives/*.deb
    echo force-unsafe-io >"$pristine.partial/etc/dpkg/dpkg.cfg.d/no-sync"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$pristine.partial/usr/sbin/policy-rc.d" # start no services
    mv "$pristine.partial" "$pristine"
  fi
  rm -rf --one-file-system "$root" "$root.partial"
  cp -a "$pristine" "$root.partial"
  cp --dereference /etc/hosts /etc/resolv.conf "$root.partial/etc"
  # It uses this machine's mirror as this machine does: through its proxy, and with its rule for a snapshot's dates.
  apt-config dump --no-empty Acquire::{http,https,Check-Valid-Until,Check-Date} >"$root.partial/etc/apt/apt.conf.d/mirror"
  mv "$root.partial" "$root"
}

# in_root DIRECTORY COMMAND...: with a bare environment, and with mounts and processes that end when it does.
in_root() {
  local name variables=(HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin:/sbin:/bin DEBIAN_FRONTEND=noninteractive)
  for name in http_proxy https_proxy no_proxy CMAKE_BUILD_PARALLEL_LEVEL LOCKSTEP_KOKKOS_URL; do
    [[ ! -v $name ]] || variables+=("$name=${!name}")
  done
  # shellcheck disable=SC2016  # for the inner shell
  unshare --mount --pid --ipc --fork --kill-child bash -ec '
    root=$1
    mount --bind "$root" "$root"
    mount -t proc proc "$root/proc"
    mount --rbind /sys "$root/sys"
    mount --rbind /dev "$root/dev"
    mount -t tmpfs tmpfs "$root/dev/shm"
    while shift && [[ $1 != -- ]]; do mkdir -p "$root${1##*:}" && mount --bind "${1%:*}" "$root${1##*:}"; done
    chroot "$root" "${@:2}"' \
    in_root "$1" "${shared_directories[@]}" -- env -i "${variables[@]}" "${@:2}"
}

# install_in_root DIRECTORY PACKAGE...
install_in_root() {
  say "Installing ${*:2} in $1"
  quietly in_root "$1" apt-get -o Acquire::Retries=3 update &&
    quietly in_root "$1" apt-get -y -o Acquire::Retries=3 install "${@:2}"
}

# Lets the builds in a root use this machine's compiler cache.
share_ccache() {
  have ccache || return 0
  local directory
  directory=$(ccache --get-config cache_dir)
  mkdir -p "$directory"
  shared_directories+=("$directory:/root/.cache/ccache")
  # Without this machine's limit on its size, the other ccache would trim it to the default.
  [[ ! -d $1 ]] || { mkdir -p "$1/etc" && echo "max_size = $(ccache --get-config max_size)" >"$1/etc/ccache.conf"; }
}
