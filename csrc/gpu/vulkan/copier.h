// A stream that also copies. The host's bytes pass through a ring of memory that both sides see.
#pragma once

#include "core/buffer.h"
#include "gpu/vulkan/slab.h"
#include "gpu/vulkan/stream.h"

namespace colibri::gpu::vulkan {

// The caller keeps the regions alive. To be used by one thread at a time.
class Copier {
 public:
  Copier(std::shared_ptr<Context> context, Queue& queue, Index block_bytes)
      : block_bytes_(block_bytes), stream_(std::move(context), queue) {}

  Stream& stream() { return stream_; }

  // These three leave their work for the stream's next flush. An upload waits only if the whole
  // ring is still in the queue.
  void upload(Region target, ConstBytes bytes);
  void copy(Region source, Region target, Index size);
  void zero(Region target, Index size);  // whole words

  // Waits for the copy, and so for all before it.
  void download(Region source, Bytes bytes);

 private:
  static constexpr Index kBlocks = 4;

  struct Range {
    Region start;
    Index size;
  };

  // The offset of bytes in the ring that no queued copy uses, at most one block of them.
  Index take(Index size);

  // Where to record a write, behind a barrier if it needs one.
  VkCommandBuffer commands_to_write(Region target, Index size);

  Index block_bytes_;
  std::unique_ptr<Slab> ring_;                    // made when first needed
  std::array<std::uint64_t, kBlocks> drained_{};  // the last submission that uses each block
  Index block_ = 0;
  Index used_ = 0;              // bytes of that block
  std::vector<Range> written_;  // since the last barrier
  Index written_after_ = -1;    // so many submissions
  Stream stream_;               // last, so that it waits before the ring is freed
};

// Makes what the GPU has written readable by the host, once the host has waited.
inline void show_to_host(VkCommandBuffer commands) {
  barrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_ACCESS_MEMORY_WRITE_BIT,
          VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
}

}  // namespace colibri::gpu::vulkan
