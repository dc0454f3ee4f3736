// Neighbouring operations in one launch. A launch costs a GPU some microseconds however little it
// does, and a small model's token is made of little else.
//
// Each function returns whether it has encoded the operation, and perhaps those that follow it.
// Every result is still written, with the same bits, so nothing may depend on the answer.
#pragma once

#include "gpu/encoder.h"

namespace colibri::gpu {

// metal/sum_and_norm.metal: an optional MoeBlockEnd, an optional Add, and a RmsNorm.
bool fuse_with_norm(const MoeBlockEnd& op, Encoder& encoder);
bool fuse_with_norm(const Add& op, Encoder& encoder);
bool fuse_with_norm(const RmsNorm& op, Encoder& encoder);

// metal/turn_heads.metal: an optional RmsNorm, a Rope, and an optional KvWrite.
bool fuse_with_rope(const RmsNorm& op, Encoder& encoder);
bool fuse_with_rope(const Rope& op, Encoder& encoder);

}  // namespace colibri::gpu
