#pragma once

#include "ops/update.hpp"

// Kernels::update and ::measure_update for a GPU's host, whose memory its kernels cannot reach. They have the
// same bits, and use all the host's threads.
namespace lockstep::ops {

void update_on_host(const Update& update);
void measure_update_on_host(const Update& update, const UpdateSquares& squares);

}  // namespace lockstep::ops
