// A backend's buffers, which any thread may store into or drop.
#pragma once

#include "gpu/vulkan/allocator.h"
#include "gpu/vulkan/copier.h"

namespace colibri::gpu::vulkan {

// What those buffers share.
class Buffers : public std::enable_shared_from_this<Buffers> {
 public:
  Buffers(std::shared_ptr<Context> context, std::shared_ptr<Allocator> allocator)
      : context(std::move(context)), allocator_(std::move(allocator)) {}

  std::shared_ptr<Buffer> allocate(Index size);

  // The memory of a buffer from `allocate`, which must hold that range.
  const Block& block_of(const Buffer& buffer, Index offset, Index length) const;

  const std::shared_ptr<Context> context;
  std::atomic<Index> bytes_to_device = 0;
  std::atomic<Index> unpinned_bytes = 0;  // of those, what an uploader had to stage first
  std::atomic<Index> peak_bytes = 0;

 private:
  class VulkanBuffer;

  // Returns when the work has been done. Does not wait for the backend's own stream.
  void copy_aside(const std::function<void(Copier&)>& work);

  std::shared_ptr<Allocator> allocator_;
  std::atomic<Index> held_bytes_ = 0;
  std::mutex mutex_;
  // There come to be as many as there are threads that store at once.
  std::vector<std::unique_ptr<Copier>> idle_copiers_;
};

}  // namespace colibri::gpu::vulkan
