#include "gpu/cuda/staged_stream.h"

#include <algorithm>
#include <cstring>

namespace colibri::gpu::cuda {

StagedStream::StagedStream(std::size_t block_bytes)
    : block_bytes_(block_bytes), stream_(make_stream()) {
  void* ring = nullptr;
  check_allocation(cudaMallocHost(&ring, kBlocks * block_bytes), "pinned host memory");
  ring_.reset(ring);
  for (Event& event : drained_) {
    event = make_event(cudaEventDisableTiming);
  }
}

StagedStream::~StagedStream() {
  cudaStreamSynchronize(get());  // queued copies may still read the ring
}

void StagedStream::upload(std::uint8_t* destination, ConstBytes bytes) {
  for (std::size_t done = 0; done < bytes.size(); done += block_bytes_) {
    const std::size_t size = std::min(block_bytes_, bytes.size() - done);
    std::uint8_t* staged = take(size);
    std::memcpy(staged, bytes.data() + done, size);
    check(cudaMemcpyAsync(destination + done, staged, size, cudaMemcpyHostToDevice, get()),
          "copy to the GPU");
  }
}

void StagedStream::download(const std::uint8_t* source, Bytes bytes) {
  for (std::size_t done = 0; done < bytes.size(); done += block_bytes_) {
    const std::size_t size = std::min(block_bytes_, bytes.size() - done);
    std::uint8_t* staged = take(size);
    check(cudaMemcpyAsync(staged, source + done, size, cudaMemcpyDeviceToHost, get()),
          "copy from the GPU");
    wait();
    std::memcpy(bytes.data() + done, staged, size);
  }
  if (bytes.empty()) {
    wait();
  }
}

void StagedStream::wait() {
  check(cudaStreamSynchronize(get()), "finish its work");
  used_ = 0;
}

// Small copies share a block, so that they need no event of their own.
std::uint8_t* StagedStream::take(std::size_t size) {
  constexpr std::size_t kAlignment = 256;
  if (used_ + size > block_bytes_) {
    check(cudaEventRecord(drained_[block_].get(), get()), "record an event");
    block_ = (block_ + 1) % kBlocks;
    used_ = 0;
    // Returns at once for an event that was never recorded.
    check(cudaEventSynchronize(drained_[block_].get()), "finish a copy");
  }
  std::uint8_t* start = static_cast<std::uint8_t*>(ring_.get()) + block_ * block_bytes_ + used_;
  used_ += (size + kAlignment - 1) / kAlignment * kAlignment;
  return start;
}

}  // namespace colibri::gpu::cuda
