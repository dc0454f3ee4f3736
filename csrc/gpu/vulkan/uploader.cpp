#include "gpu/vulkan/uploader.h"

#include "core/host_buffer.h"
#include "core/process.h"

namespace colibri::gpu::vulkan {
namespace {

constexpr Index kUnpinnedBlockBytes = 4 << 20;

// Our own mapping has huge pages, which the CPU's kernels want, and can take unbuffered reads. A
// driver's mapping may do neither.
class PinnedBuffer : public Buffer {
 public:
  PinnedBuffer(const std::shared_ptr<Context>& context, Index size)
      : Buffer(size),
        context_(context.get()),
        memory_(
            round_up(std::max<Index>(size, 1), std::max<Index>(context->gpu.import_alignment, 1))),
        slab_(Slab::import(context, memory_.host(), memory_.size())) {
    host_ = memory_.host();
    address_ = memory_.address();
  }

  // Null for memory that the driver would not pin, which can still be copied from, only more
  // slowly.
  const Slab* slab_in(const Context& context) const {
    return &context == context_ ? slab_.get() : nullptr;
  }

 private:
  const Context* context_;
  HostBuffer memory_;
  std::unique_ptr<Slab> slab_;
};

class VulkanUploader : public Uploader {
 public:
  VulkanUploader(std::shared_ptr<Buffers> buffers, std::shared_ptr<Stream> compute)
      : buffers_(std::move(buffers)),
        compute_(std::move(compute)),
        copier_(buffers_->context, buffers_->context->uploader_queue(), kUnpinnedBlockBytes) {}

  void start(const std::shared_ptr<Buffer>& source, Index source_offset,
             const std::shared_ptr<Buffer>& target, Index target_offset, Index size) override {
    source->check_range(source_offset, size);
    require(source->host() != nullptr, "upload", "a source in the host's memory");
    const Region place = buffers_->block_of(*target, target_offset, size).start + target_offset;
    Stream& stream = copier_.stream();
    stream.follow(*compute_);
    const auto* pinned = dynamic_cast<const PinnedBuffer*>(source.get());
    if (const Slab* slab = pinned ? pinned->slab_in(*buffers_->context) : nullptr) {
      copier_.copy(slab->start() + source_offset, place, size);
      stream.keep(source);
    } else {
      copier_.upload(place, ConstBytes(source->host() + source_offset, size));
      buffers_->unpinned_bytes += size;
    }
    stream.keep(target);
    stream.flush();
    buffers_->bytes_to_device += size;
  }

  void join() override { compute_->follow(copier_.stream()); }

 private:
  std::shared_ptr<Buffers> buffers_;
  std::shared_ptr<Stream> compute_;
  Copier copier_;
};

}  // namespace

std::shared_ptr<Buffer> allocate_pinned(const std::shared_ptr<Context>& context, Index size) {
  require(size >= 0 && size < Index{1} << 60, "allocate", "a size from 0 to 2^60, got ", size);
  context->throw_if_failed();
  return owned_by_this_process(std::make_unique<PinnedBuffer>(context, size));
}

std::unique_ptr<Uploader> make_uploader(std::shared_ptr<Buffers> buffers,
                                        std::shared_ptr<Stream> compute) {
  buffers->context->throw_if_failed();
  return std::make_unique<VulkanUploader>(std::move(buffers), std::move(compute));
}

}  // namespace colibri::gpu::vulkan
