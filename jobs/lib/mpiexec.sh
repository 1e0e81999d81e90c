# shellcheck shell=bash
# For schedulers that leave the start of the ranks to the MPI library.

# exec_mpiexec HOST_FILE CMD...: one rank for each line of the file, bound to OMP_NUM_THREADS cores of its own.
exec_mpiexec() {
  local hosts=$1 threads=${OMP_NUM_THREADS:-1} ranks per_node options
  shift
  ranks=$(grep -c . "$hosts") || exit
  per_node=$(grep -cxF -- "$(head -n 1 "$hosts")" "$hosts")
  export OMP_NUM_THREADS=$threads OMP_PLACES=${OMP_PLACES:-cores} OMP_PROC_BIND=${OMP_PROC_BIND:-close}

  case $(mpiexec --version 2>&1) in
    *HYDRA*) # MPICH, MVAPICH
      options=(-f "$hosts" -ppn "$per_node" -bind-to "core:$threads") ;;
    *Intel*) # A size in numbers would count hardware threads, and not cores.
      options=(-f "$hosts" -ppn "$per_node" -genv I_MPI_PIN_DOMAIN auto:compact) ;;
    *OpenRTE* | *'Open MPI'* | *Spectrum*)
      options=(--hostfile "$hosts" --map-by "ppr:$per_node:node:PE=$threads" --bind-to core
        -x OMP_NUM_THREADS -x OMP_PLACES -x OMP_PROC_BIND)
      if [[ -v LOCKSTEP_TIME_LIMIT ]]; then options+=(-x LOCKSTEP_TIME_LIMIT); fi ;;
    'mpiexec version '*) # HPE Cray PALS, which would run a copy of the program, away from lockstep-cuda
      options=(--hostfile "$hosts" --ppn "$per_node" --depth "$threads" --cpu-bind depth --no-transfer) ;;
    *)
      say "mpiexec is missing or of an unknown kind; load the MPI module, or define launch in the job script" >&2
      exit 2 ;;
  esac
  exec mpiexec -n "$ranks" "${options[@]}" "$@"
}
