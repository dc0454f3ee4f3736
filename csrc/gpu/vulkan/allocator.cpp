#include "gpu/vulkan/allocator.h"

#include <algorithm>
#include <map>

namespace colibri::gpu::vulkan {
namespace {

constexpr Index kGranule = 256;
constexpr Index kPage = 4096;  // what an unbuffered read asks of its target
constexpr Index kUsualLargestShared = 8 << 20;
constexpr Index kSharers = 8;  // of that size, which fill a slab

// The bytes before a slab's first whole page.
Index lead_of(const Slab& slab) {
  return -(slab.host ? reinterpret_cast<std::uintptr_t>(slab.host) : slab.address) % kPage;
}

}  // namespace

// A slab, and which of its bytes are free.
class Arena {
 public:
  Arena(std::unique_ptr<Slab> owned, Index size)
      : slab(std::move(owned)), lead_(lead_of(*slab)), gaps_{{lead_, lead_ + size}} {}

  // The offset of the first place that fits.
  std::optional<Index> take(Index size) {
    const std::lock_guard lock(mutex_);
    for (const auto& gap : gaps_) {
      const auto [first, end] = gap;
      const Index start = lead_ + round_up(first - lead_, size < kPage ? kGranule : kPage);
      if (start + size <= end) {
        gaps_.erase(first);
        if (first < start) {
          gaps_[first] = start;
        }
        if (start + size < end) {
          gaps_[start + size] = end;
        }
        return start;
      }
    }
    return std::nullopt;
  }

  void give_back(Index start, Index size) {
    const std::lock_guard lock(mutex_);
    const auto following = gaps_.extract(start + size);
    const Index end = following ? following.mapped() : start + size;
    const auto later = gaps_.lower_bound(start);
    const bool joins_earlier = later != gaps_.begin() && std::prev(later)->second == start;
    gaps_[joins_earlier ? std::prev(later)->first : start] = end;
  }

  const std::unique_ptr<Slab> slab;

 private:
  Index lead_;
  std::mutex mutex_;
  std::map<Index, Index> gaps_;  // from the start of each to its end
};

Block::Block(std::shared_ptr<Arena> arena, Index offset, Index size)
    : size(size),
      start(arena->slab->start() + offset),
      address(arena->slab->address + offset),
      host(arena->slab->host ? arena->slab->host + offset : nullptr),
      is_cached(arena->slab->is_cached),
      arena_(std::move(arena)) {}

Block::~Block() {
  arena_->give_back(start.offset, size);
}

Allocator::Allocator(std::shared_ptr<Context> context) : context_(std::move(context)) {
  const Adapter& gpu = context_->gpu;
  largest_block_ = (gpu.largest_allocation / kPage - 1) * kPage;  // the rest is for `lead_of`
  // So that a full memory takes at most half of the allocations.
  largest_shared_ =
      std::max(kUsualLargestShared, 2 * gpu.buffer_bytes() / gpu.limits().maxMemoryAllocationCount);
}

MemoryLimits Allocator::limits() const {
  const std::vector<Index> by_heap = free_bytes();
  Index free = 0;
  for (const std::uint32_t heap : context_->gpu.buffer_heaps()) {
    free += by_heap[heap];
  }
  return {free, largest_block_, context_->gpu.unified};
}

std::unique_ptr<Block> Allocator::allocate(Index wanted) {
  require(wanted >= 0, "allocate", "a size of 0 or more, got ", wanted);
  if (wanted > largest_block_) {
    throw ComputeError(concat("out of memory: a Vulkan buffer holds at most ", largest_block_,
                              " bytes here, and one of ", wanted, " is needed"));
  }
  const Index size = round_up(std::max<Index>(wanted, 1), kGranule);
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Arena> arena;
  if (size <= largest_shared_) {
    std::erase_if(shared_, [](const std::weak_ptr<Arena>& each) { return each.expired(); });
    for (const std::weak_ptr<Arena>& each : shared_) {
      const std::shared_ptr<Arena> old = each.lock();
      if (const auto offset = old ? old->take(size) : std::nullopt) {
        return std::make_unique<Block>(old, *offset, size);
      }
    }
    // A model has many buffers of one size, and those then leave no remainder.
    const Index step = round_up(size, kPage);
    arena = make_arena(std::min(kSharers * largest_shared_, largest_block_) / step * step);
    if (arena) {
      shared_.push_back(arena);
    }
  }
  arena = arena ? arena : make_arena(size);
  if (!arena) {
    throw ComputeError(concat("out of memory: Vulkan could not allocate ", wanted, " bytes, with ",
                              limits().free, " left of what the GPU may use"));
  }
  return std::make_unique<Block>(arena, *arena->take(size), size);
}

std::vector<Index> Allocator::free_bytes() const {
  const Adapter& gpu = context_->gpu;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  if (gpu.has_budget) {
    VkPhysicalDeviceMemoryProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                          &budget};
    vk.GetPhysicalDeviceMemoryProperties2(gpu.handle, &all);
  }
  std::vector<Index> free;
  for (std::uint32_t heap = 0; heap < gpu.memory.memoryHeapCount; ++heap) {
    const Index room = gpu.has_budget ? budget.heapBudget[heap] : gpu.memory.memoryHeaps[heap].size;
    const Index used = gpu.has_budget ? static_cast<Index>(budget.heapUsage[heap])
                                      : context_->allocated_bytes[heap].load();
    free.push_back(std::max<Index>(room - used, 0));
  }
  return free;
}

std::shared_ptr<Arena> Allocator::make_arena(Index size) const {
  const Adapter& gpu = context_->gpu;
  // Beyond its budget a driver may still say yes, and then page over the bus.
  const std::vector<Index> free = free_bytes();
  std::vector<std::uint32_t> types = gpu.buffer_types;
  std::erase_if(types,
                [&](auto type) { return free[gpu.memory.memoryTypes[type].heapIndex] < size; });
  std::unique_ptr<Slab> slab = Slab::allocate(context_, size, types, gpu.unified);
  // Room to align is asked for only where it is needed, as it could cost a card a page of 2 MB.
  if (slab && lead_of(*slab) != 0) {
    slab.reset();
    slab = Slab::allocate(context_, size + kPage, types, gpu.unified);
  }
  return slab ? std::make_shared<Arena>(std::move(slab), size) : nullptr;
}

}  // namespace colibri::gpu::vulkan
