// What goes into a command buffer: copies, and launches whose objects are already looked up.
#pragma once

#import <Metal/Metal.h>

#include <vector>

#include "gpu/device.h"
#include "gpu/metal/pipelines.h"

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

// Launches for one serial encoder. Owns the buffers that they use.
class ComputePass {
 public:
  // Throws DeviceError for a launch that this GPU cannot run.
  ComputePass(const Pipelines& pipelines, std::vector<Launch> launches);

  void encode(id<MTLCommandBuffer> commands) const;

 private:
  struct Dispatch {
    Launch launch;
    id<MTLComputePipelineState> pipeline;
    std::vector<id<MTLBuffer>> bound;          // one for each of the launch's bindings
    std::vector<id<MTLBuffer>> newly_reached;  // indirect buffers not yet named for such a use
  };

  std::vector<Dispatch> dispatches_;
};

}  // namespace colibri::gpu::metal
