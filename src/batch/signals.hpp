#pragma once

#include <string_view>

// USR1, USR2, TERM and INT ask a run to save and pause. Between them they cover the warnings of Slurm and
// LSF, the end of a job under any scheduler, and Ctrl-C.
namespace lockstep::batch {

// Keeps the signals waiting until catch_stop_signals(). Call it before MPI_Init, which can take minutes on a
// large job.
void hold_stop_signals();

// From now on the signals are only noted. Call it after MPI_Init, where MPICH takes USR1 for itself.
void catch_stop_signals();

// The latest one that this process received, or 0.
int received_stop_signal();

std::string_view stop_signal_name(int number);

}  // namespace lockstep::batch
