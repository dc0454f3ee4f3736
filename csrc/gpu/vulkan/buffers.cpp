#include "gpu/vulkan/buffers.h"

#include <cstring>

#include "core/process.h"

namespace colibri::gpu::vulkan {
namespace {

// Small, so that most of an expert crosses the bus while the rest is still being staged.
constexpr Index kStoreBlockBytes = 1 << 20;

}  // namespace

class Buffers::VulkanBuffer : public Buffer {
 public:
  VulkanBuffer(std::shared_ptr<Buffers> buffers, std::unique_ptr<Block> memory, Index size)
      : Buffer(size), owner(std::move(buffers)), block(std::move(memory)) {
    host_ = block->host;
    address_ = block->address;
    owner->peak_bytes = std::max(owner->peak_bytes.load(), owner->held_bytes_ += size);
  }

  ~VulkanBuffer() override { owner->held_bytes_ -= size(); }

  void store(Index offset, ConstBytes bytes) override {
    if (host_ != nullptr) {
      return Buffer::store(offset, bytes);
    }
    check_range(offset, std::ssize(bytes));
    owner->copy_aside([&](Copier& copier) { copier.upload(block->start + offset, bytes); });
    owner->bytes_to_device += std::ssize(bytes);
  }

  const std::shared_ptr<Buffers> owner;
  const std::unique_ptr<Block> block;
};

std::shared_ptr<Buffer> Buffers::allocate(Index size) {
  context->throw_if_failed();
  std::unique_ptr<Block> block = allocator_->allocate(size);
  if (block->host != nullptr) {
    std::memset(block->host, 0, block->size);
  } else {
    // Finished here, since a store on another stream could otherwise overtake it.
    copy_aside([&](Copier& copier) { copier.zero(block->start, block->size); });
  }
  return owned_by_this_process(
      std::make_unique<VulkanBuffer>(shared_from_this(), std::move(block), size));
}

const Block& Buffers::block_of(const Buffer& buffer, Index offset, Index length) const {
  const auto* own = dynamic_cast<const VulkanBuffer*>(&buffer);
  require(own != nullptr && own->owner->context == context, "vulkan", "a buffer of this backend");
  buffer.check_range(offset, length);
  return *own->block;
}

void Buffers::copy_aside(const std::function<void(Copier&)>& work) {
  std::unique_ptr<Copier> copier;
  if (const std::lock_guard lock(mutex_); !idle_copiers_.empty()) {
    copier = std::move(idle_copiers_.back());
    idle_copiers_.pop_back();
  }
  if (!copier) {
    copier = std::make_unique<Copier>(context, context->store_queue(), kStoreBlockBytes);
  }
  work(*copier);
  copier->stream().wait();
  const std::lock_guard lock(mutex_);
  idle_copiers_.push_back(std::move(copier));
}

}  // namespace colibri::gpu::vulkan
