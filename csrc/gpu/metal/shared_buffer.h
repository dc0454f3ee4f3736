// Memory that Metal allocates and that both processors address.
#pragma once

#import <Metal/Metal.h>

#include "core/backend.h"
#include "gpu/metal/residency.h"

namespace colibri::gpu::metal {

MemoryLimits memory_limits_of(id<MTLDevice> device);

// Zero-filled. May be destroyed on any thread.
class SharedBuffer : public Buffer {
 public:
  // Throws ComputeError when memory is short. One that serves a single copy needs no `residency`.
  SharedBuffer(id<MTLDevice> device, Index size, std::shared_ptr<Residency> residency = {});
  ~SharedBuffer() override;

  // Throws InputError for a buffer of another backend.
  static const SharedBuffer& from(const Buffer& buffer);

  id<MTLBuffer> handle() const { return handle_; }

 private:
  id<MTLBuffer> handle_;
  std::shared_ptr<Residency> residency_;
};

}  // namespace colibri::gpu::metal
