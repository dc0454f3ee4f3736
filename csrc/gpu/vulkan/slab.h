// One allocation of the driver's, under one VkBuffer.
#pragma once

#include <span>

#include "gpu/vulkan/context.h"

namespace colibri::gpu::vulkan {

// Where some bytes start.
struct Region {
  Region operator+(Index bytes) const { return {buffer, offset + bytes}; }

  VkBuffer buffer;
  VkDeviceSize offset;
};

class Slab {
 public:
  // Of the first of those memory types that can give it. Null if none can.
  static std::unique_ptr<Slab> allocate(const std::shared_ptr<Context>& context, Index size,
                                        std::span<const std::uint32_t> types, bool mapped);

  // Over the caller's memory, to copy from. Null if the driver will not take it.
  static std::unique_ptr<Slab> import(const std::shared_ptr<Context>& context, void* memory,
                                      Index size);

  ~Slab();

  Region start() const { return {buffer_.get(), 0}; }

  std::uint64_t address = 0;
  std::uint8_t* host = nullptr;
  bool is_cached = false;  // so that the host reads it quickly

 private:
  explicit Slab(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  // Each returns false if the driver refuses.
  bool make_buffer(Index size, VkBufferUsageFlags usage, const void* extension);
  bool bind_memory(std::span<const std::uint32_t> types, const void* extension);

  std::shared_ptr<Context> context_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  VkMemoryRequirements needs_{};
  std::uint32_t heap_ = 0;
};

}  // namespace colibri::gpu::vulkan
