#pragma once

#include <string_view>

// USR1, USR2, TERM, INT, HUP and XCPU ask a command to stop. Between them they cover the warnings of Slurm
// and LSF, the end of a job under any scheduler, Ctrl-C, a lost terminal and `ulimit -t`.
namespace lockstep::batch {

enum class OnSignal {
  pause,  // it is only noted, for received_stop_signal()
  end     // the process removes its unfinished files, says so, and ends with 128 + the signal's number
};

// Keeps the signals waiting, in this thread, those that it starts, and a program that it becomes. No handler
// then runs, such as MPICH's for USR1. A broken pipe and `ulimit -f` become errors of the write.
void hold_stop_signals();

// Starts the thread that takes them.
void answer_stop_signals(OnSignal answer);

// From now on SIGINT does not end the process. The second tells whether one has come since it was last
// called.
void catch_interrupts();
bool take_interrupt();

// For all ranks but the first, which has the files and the message. A launcher kills it when another ends.
void let_first_rank_end_first();

// The latest one that this process received, or 0.
int received_stop_signal();

std::string_view stop_signal_name(int number);

}  // namespace lockstep::batch
