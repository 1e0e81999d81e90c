# shellcheck shell=bash disable=SC2154  # setup.sh sets $cache
# Unpacks Debian's packages for another processor into the cache. Nothing is installed, and none of it is run.

# unpack_tree DIRECTORY ARCHITECTURE RELEASE PACKAGE...
unpack_tree() {
  local partial=$1.partial link
  rm -rf "$partial"
  quietly mmdebstrap --variant=extract "--architectures=$2" "--include=base-files ${*:4}" --skip=check/qemu \
    "$3" "$partial" ${LOCKSTEP_DEBIAN_MIRROR:+"$LOCKSTEP_DEBIAN_MIRROR"} || return
  rm -rf "${partial:?}/dev" "${partial:?}/var" "$partial/usr/share/doc"
  find "$partial" -type l -lname '/*' | while read -r link; do
    ln -sfnr "$partial$(readlink "$link")" "$link"
  done
  mv "$partial" "$1"
}

# provide_tree ARCHITECTURE RELEASE PACKAGE...: sets $tree to a directory with them and all that they need.
provide_tree() {
  tree=$cache/trees/$1-$2-$(sha256sum <<<"${*:3}" | cut -c1-8)
  [[ ! -d $tree ]] || return 0
  say "Unpacking ${*:3} of Debian $2 for $1"
  mkdir -p "$cache/trees"
  unpack_tree "$tree" "$@" || fail "could not fetch them; LOCKSTEP_DEBIAN_MIRROR chooses another mirror"
}
