// metal/tile_sizes.metal for CUDA. That file says what each name means.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

constexpr uint cb_kda_batch = 8;
constexpr uint cb_index_heads = 16;

}  // namespace msl
