#include "gpu/metal/shared_buffer.h"

#include <algorithm>

#include "core/errors.h"

namespace colibri::gpu::metal {
namespace {

// Metal has no empty buffers, and wants room for one element, such as a float4, behind a binding.
constexpr Index kLeastLength = 16;

}  // namespace

MemoryLimits memory_limits_of(id<MTLDevice> device) {
  // Beyond the recommended size come paging and failed command buffers.
  const auto recommended = static_cast<Index>(device.recommendedMaxWorkingSetSize);
  const auto taken = static_cast<Index>(device.currentAllocatedSize);
  return {.free = std::max<Index>(recommended - taken, 0),
          .largest_buffer = static_cast<Index>(device.maxBufferLength),
          .unified = static_cast<bool>(device.hasUnifiedMemory)};
}

SharedBuffer::SharedBuffer(id<MTLDevice> device, Index size, std::shared_ptr<Residency> residency)
    : Buffer(size), residency_(std::move(residency)) {
  require(size >= 0, "allocate", "a size of 0 or more, got ", size);
  const MemoryLimits limits = memory_limits_of(device);
  if (size > limits.largest_buffer) {
    throw ComputeError(concat("out of memory: a Metal buffer holds at most ", limits.largest_buffer,
                              " bytes here, and one of ", size, " is needed"));
  }
  if (size <= limits.free) {
    handle_ = [device newBufferWithLength:std::max(size, kLeastLength)
                                  options:MTLResourceStorageModeShared];
  }
  if (handle_ == nil) {
    throw ComputeError(concat("out of memory: Metal could not allocate ", size, " bytes, with ",
                              limits.free, " left of what the GPU may use"));
  }
  host_ = static_cast<std::uint8_t*>([handle_ contents]);
  address_ = handle_.gpuAddress;
  if (residency_) {
    residency_->add(handle_);
  }
}

SharedBuffer::~SharedBuffer() {
  // The last owner may be a reader thread, which has no pool.
  @autoreleasepool {
    if (residency_) {
      residency_->remove(handle_);
    }
    handle_ = nil;
  }
}

const SharedBuffer& SharedBuffer::from(const Buffer& buffer) {
  const auto* shared = dynamic_cast<const SharedBuffer*>(&buffer);
  require(shared != nullptr, "metal", "a buffer that the Metal backend allocated");
  return *shared;
}

}  // namespace colibri::gpu::metal
