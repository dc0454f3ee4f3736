// What goes into a command buffer: copies, and launches whose objects are already looked up.
#pragma once

#import <Metal/Metal.h>

#include <vector>

#include "gpu/device.h"
#include "gpu/metal/pipelines.h"
#include "gpu/pacer.h"

namespace colibri::gpu::metal {

// On macOS, the offsets and size of a copy between buffers must be multiples of this.
inline constexpr Index kCopyAlignment = 4;

// All of `source` goes to `offset` in `destination`.
struct Copy {
  std::shared_ptr<Buffer> source;
  std::shared_ptr<Buffer> destination;
  Index offset;

  void encode(id<MTLCommandBuffer> commands) const;
};

// A portion's place in its queue.
//
// Metal goes on with the command buffers behind one that it has ended. Their kernels would take
// leftovers for ids and addresses, and could write anywhere. So a portion ends by counting itself
// as finished, and every kernel returns at once unless all portions before its own have.
// cmake/translate_metal.py gives the kernels that opening, and lets them start at any threadgroup.
struct Turn {
  id<MTLBuffer> finished;  // the count
  std::uint32_t number;
};

// Launches that are encoded in portions, each for one serial encoder. Owns the buffers that they
// use.
class ComputePass {
 public:
  // Throws DeviceError for a launch that this GPU cannot run.
  ComputePass(const Pipelines& pipelines, std::vector<Launch> launches);

  std::span<const Launch> launches() const { return launches_; }

  void encode(const Portion& portion, const Turn& turn, id<MTLCommandBuffer> commands) const;

 private:
  // The objects of a launch.
  struct Dispatch {
    id<MTLComputePipelineState> pipeline;
    std::vector<id<MTLBuffer>> bound;
    std::vector<id<MTLBuffer>> reached;
  };

  std::vector<Launch> launches_;
  std::vector<Dispatch> dispatches_;
  id<MTLComputePipelineState> finish_portion_;
};

}  // namespace colibri::gpu::metal
