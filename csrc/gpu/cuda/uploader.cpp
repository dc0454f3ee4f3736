#include "gpu/cuda/uploader.h"

#include <set>

#include "core/host_buffer.h"
#include "core/process.h"

namespace colibri::gpu::cuda {
namespace {

// Our own mapping has huge pages, which the CPU's kernels want and cudaMallocHost does not give.
class PinnedBuffer : public HostBuffer {
 public:
  PinnedBuffer(std::shared_ptr<Context> context, Index size)
      : HostBuffer(size), context_(std::move(context)) {
    // Memory that the system will not pin can still be copied from, only more slowly.
    pinned_ = cudaHostRegister(host_, size, cudaHostRegisterDefault) == cudaSuccess;
    if (!pinned_) {
      cudaGetLastError();  // forgets it
    }
  }

  ~PinnedBuffer() override {
    if (pinned_) {
      cudaHostUnregister(host_);
    }
  }

 private:
  std::shared_ptr<Context> context_;
  bool pinned_ = false;
};

class CudaUploader : public Uploader {
 public:
  explicit CudaUploader(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  ~CudaUploader() override { cudaStreamSynchronize(stream_.get()); }

  void start(const std::shared_ptr<Buffer>& source, Index source_offset,
             const std::shared_ptr<Buffer>& target, Index target_offset, Index size) override {
    source->check_range(source_offset, size);
    require(source->host() != nullptr, "upload", "a source in the host's memory");
    std::uint8_t* destination = device_pointer(*target, target_offset, size);
    in_use_.insert({source, target});
    context_->use([&] {
      follow(stream_.get(), context_->compute.get());
      check(cudaMemcpyAsync(destination, source->host() + source_offset, size,
                            cudaMemcpyHostToDevice, stream_.get()),
            "copy to the GPU");
    });
    context_->bytes_to_device += size;
  }

  void join() override {
    context_->use([&] { follow(context_->compute.get(), stream_.get()); });
  }

 private:
  // The later work of `follower` waits for the earlier work of `leader`.
  void follow(cudaStream_t follower, cudaStream_t leader) {
    check(cudaEventRecord(event_.get(), leader), "record an event");
    check(cudaStreamWaitEvent(follower, event_.get(), 0), "order two streams");
  }

  std::shared_ptr<Context> context_;
  std::set<std::shared_ptr<Buffer>> in_use_;  // so that they outlive the queued copies
  Stream stream_ = make_stream();
  Event event_ = make_event(cudaEventDisableTiming);
};

}  // namespace

std::shared_ptr<Buffer> allocate_pinned(std::shared_ptr<Context> context, Index size) {
  return context->use(
      [&] { return owned_by_this_process(std::make_unique<PinnedBuffer>(context, size)); });
}

std::unique_ptr<Uploader> make_uploader(std::shared_ptr<Context> context) {
  return context->use([&] { return std::make_unique<CudaUploader>(context); });
}

}  // namespace colibri::gpu::cuda
