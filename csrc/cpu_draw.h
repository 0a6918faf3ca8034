// SPDX-License-Identifier: Apache-2.0
// The CPU's entry points. They touch no Python object.
#pragma once

#include "cpu_team.h"
#include "sample_logits.h"

namespace exact_draw {

void draw_on_cpu(const Batch& batch, int64_t num_positions);

// Returns false if memory ran out.
bool sample_on_cpu(const Step& step, int num_threads, Simd simd);

}  // namespace exact_draw
