#include "gpu/cuda/context.h"

#include <algorithm>

#include "core/process.h"

namespace colibri::gpu::cuda {
namespace {

// Small, so that most of an expert crosses the bus while the rest is still being staged.
constexpr std::size_t kTransferBlockBytes = 1 << 20;

class CudaBuffer : public Buffer {
 public:
  CudaBuffer(std::shared_ptr<Context> context, DeviceMemory memory, Index size)
      : Buffer(size), context_(std::move(context)), memory_(std::move(memory)) {
    address_ = reinterpret_cast<std::uint64_t>(memory_.get());
    context_->peak_bytes = std::max(context_->peak_bytes, context_->held_bytes += size);
  }

  // Queued work may still use the memory, and cudaFree does not promise to wait for it.
  ~CudaBuffer() override {
    cudaStreamSynchronize(context_->compute.get());
    context_->held_bytes -= size();
  }

  void store(Index offset, ConstBytes bytes) override {
    context_->store(device_pointer(*this, offset, std::ssize(bytes)), bytes);
  }

 private:
  std::shared_ptr<Context> context_;
  DeviceMemory memory_;
};

}  // namespace

std::uint8_t* device_pointer(const Buffer& buffer, Index offset, Index length) {
  require(dynamic_cast<const CudaBuffer*>(&buffer) != nullptr, "cuda", "a buffer of this backend");
  buffer.check_range(offset, length);
  return reinterpret_cast<std::uint8_t*>(buffer.address() + offset);
}

std::shared_ptr<Buffer> Context::allocate(Index size) {
  require(size >= 0, "allocate", "a size that is not negative, got ", size);
  return use([&] {
    const std::size_t bytes = std::max<Index>(size, 1);  // so that it has an address
    void* start = nullptr;
    check_allocation(cudaMalloc(&start, bytes), concat("a buffer of ", size, " bytes on the GPU"));
    DeviceMemory memory(start);
    // Finished here, since a store on another stream could otherwise overtake it.
    check(cudaMemsetAsync(start, 0, bytes, zeroing_.get()), "clear a buffer");
    check(cudaStreamSynchronize(zeroing_.get()), "clear a buffer");
    return owned_by_this_process(
        std::make_unique<CudaBuffer>(shared_from_this(), std::move(memory), size));
  });
}

void Context::store(std::uint8_t* destination, ConstBytes bytes) {
  use([&] {
    std::unique_ptr<StagedStream> stream = borrow_transfer_stream();
    stream->upload(destination, bytes);
    stream->wait();
    bytes_to_device += std::ssize(bytes);
    const std::lock_guard lock(mutex_);
    idle_transfer_streams_.push_back(std::move(stream));
  });
}

std::unique_ptr<StagedStream> Context::borrow_transfer_stream() {
  std::unique_lock lock(mutex_);
  if (idle_transfer_streams_.empty()) {
    lock.unlock();  // pinning memory is slow
    return std::make_unique<StagedStream>(kTransferBlockBytes);
  }
  std::unique_ptr<StagedStream> stream = std::move(idle_transfer_streams_.back());
  idle_transfer_streams_.pop_back();
  return stream;
}

void Context::throw_earlier_failure() {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    throw *failure_;
  }
}

void Context::remember(const DeviceError& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) {
    failure_ = error;
  }
}

}  // namespace colibri::gpu::cuda
