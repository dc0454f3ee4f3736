// Lets the operation that makes a few rows also write the halves that their products will need.
#pragma once

#include "gpu/encoder.h"

namespace colibri::gpu {

// Of the halves that the first of the upcoming products of `x` to need any would make.
uint form_wanted_soon(const Tensor& x, const Encoder& encoder);

bool may_overwrite(const Operation& operation, const Tensor& tensor);

}  // namespace colibri::gpu
