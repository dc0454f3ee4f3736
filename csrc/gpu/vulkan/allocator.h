// Cuts buffers out of slabs, since a driver may allow as few as 4,096 allocations.
#pragma once

#include "core/backend.h"
#include "gpu/vulkan/slab.h"

namespace colibri::gpu::vulkan {

class Arena;

// Memory with any content, aligned to 256 bytes, or to a page if it has a page or more. Any thread
// may drop it.
class Block {
 public:
  Block(std::shared_ptr<Arena> arena, Index offset, Index size);
  ~Block();
  Block(const Block&) = delete;

  const Index size;  // a multiple of 256
  const Region start;
  const std::uint64_t address;
  std::uint8_t* const host;  // null on a card
  const bool is_cached;

 private:
  std::shared_ptr<Arena> arena_;
};

// Any thread may use it.
class Allocator {
 public:
  explicit Allocator(std::shared_ptr<Context> context);

  MemoryLimits limits() const;

  // Throws ComputeError when memory is short.
  std::unique_ptr<Block> allocate(Index size);

 private:
  std::vector<Index> free_bytes() const;  // by heap
  std::shared_ptr<Arena> make_arena(Index size) const;

  std::shared_ptr<Context> context_;
  Index largest_block_;
  Index largest_shared_;  // a larger block has a slab to itself
  std::mutex mutex_;
  std::vector<std::weak_ptr<Arena>> shared_;  // each goes back to the driver with its last block
};

}  // namespace colibri::gpu::vulkan
