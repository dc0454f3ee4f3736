// A stream whose copies pass through a ring of pinned memory. Given pageable memory, CUDA copies
// several times slower and may wait for the stream first.
#pragma once

#include <array>

#include "core/buffer.h"
#include "gpu/cuda/runtime.h"

namespace colibri::gpu::cuda {

// To be used by one thread at a time.
class StagedStream {
 public:
  explicit StagedStream(std::size_t block_bytes);
  ~StagedStream();

  cudaStream_t get() const { return stream_.get(); }

  // Queues the copy. Waits only if the whole ring is still in the queue.
  void upload(std::uint8_t* destination, ConstBytes bytes);

  // Waits for the copy, and so for all before it.
  void download(const std::uint8_t* source, Bytes bytes);

  void wait();

 private:
  static constexpr std::size_t kBlocks = 4;

  // Pinned memory that no queued copy uses, of at most one block.
  std::uint8_t* take(std::size_t size);

  std::size_t block_bytes_;
  Stream stream_;
  PinnedMemory ring_;
  std::array<Event, kBlocks> drained_;  // each follows the last copy of its block
  std::size_t block_ = 0;
  std::size_t used_ = 0;  // bytes of that block
};

}  // namespace colibri::gpu::cuda
