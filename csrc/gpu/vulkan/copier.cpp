#include "gpu/vulkan/copier.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"

namespace colibri::gpu::vulkan {
namespace {

// So few travel in the command buffer itself, which spares the GPU a trip over the bus.
constexpr Index kMostInlineBytes = 4096;
constexpr std::size_t kMostGatheredWrites = 64;

}  // namespace

void Copier::upload(Region target, ConstBytes bytes) {
  const Index total = std::ssize(bytes);
  if (total > 0 && total <= kMostInlineBytes && total % 4 == 0 && target.offset % 4 == 0) {
    return vk.CmdUpdateBuffer(commands_to_write(target, total), target.buffer, target.offset, total,
                              bytes.data());
  }
  for (Index done = 0; done < total; done += block_bytes_) {
    const Index size = std::min(block_bytes_, total - done);
    const Index staged = take(size);
    std::memcpy(ring_->host + staged, bytes.data() + done, size);
    copy(ring_->start() + staged, target + done, size);
  }
}

void Copier::copy(Region source, Region target, Index size) {
  if (size > 0) {
    const VkBufferCopy range{source.offset, target.offset, static_cast<VkDeviceSize>(size)};
    vk.CmdCopyBuffer(commands_to_write(target, size), source.buffer, target.buffer, 1, &range);
  }
}

void Copier::zero(Region target, Index size) {
  vk.CmdFillBuffer(commands_to_write(target, size), target.buffer, target.offset, size, 0);
}

void Copier::download(Region source, Bytes bytes) {
  for (Index done = 0; done < std::ssize(bytes); done += block_bytes_) {
    const Index size = std::min(block_bytes_, std::ssize(bytes) - done);
    const Index staged = take(size);
    written_.clear();  // which brings a barrier: those writes may be to the source
    copy(source + done, ring_->start() + staged, size);
    show_to_host(stream_.commands());
    stream_.wait();
    std::memcpy(bytes.data() + done, ring_->host + staged, size);
    used_ = 0;
  }
  stream_.wait();
}

// Small copies share a block, so that they need no submission of their own.
Index Copier::take(Index size) {
  constexpr Index kAlignment = 256;
  if (!ring_) {
    const std::shared_ptr<Context>& context = stream_.context();
    ring_ = Slab::allocate(context, kBlocks * block_bytes_, context->gpu.staging_types, true);
    if (!ring_) {
      throw ComputeError("out of memory: Vulkan could not allocate host memory for its copies");
    }
  }
  if (used_ + size > block_bytes_) {
    drained_[block_] = stream_.flush();
    block_ = (block_ + 1) % kBlocks;
    used_ = 0;
    stream_.await(drained_[block_]);
  }
  const Index start = block_ * block_bytes_ + used_;
  used_ += round_up(size, kAlignment);
  return start;
}

// Whoever else records into the stream flushes it afterwards. So within a submission, a write needs
// a barrier only if it is the first, or overlaps another.
VkCommandBuffer Copier::commands_to_write(Region target, Index size) {
  if (written_.size() == kMostGatheredWrites) {
    stream_.flush();
  }
  const VkCommandBuffer commands = stream_.commands();
  const auto overlaps = [&](const Range& other) {
    return other.start.buffer == target.buffer && other.start.offset < target.offset + size &&
           target.offset < other.start.offset + other.size;
  };
  if (written_after_ != stream_.submissions() || written_.empty() ||
      std::ranges::any_of(written_, overlaps)) {
    full_barrier(commands);
    written_.clear();
    written_after_ = stream_.submissions();
  }
  written_.push_back({target, size});
  return commands;
}

}  // namespace colibri::gpu::vulkan
