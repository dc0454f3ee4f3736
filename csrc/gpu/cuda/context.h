// What a CUDA device shares with its buffers, which any thread may store into or drop.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/cuda/staged_stream.h"

namespace colibri::gpu::cuda {

// The first of those that CUDA_VISIBLE_DEVICES leaves.
inline constexpr int kDeviceOrdinal = 0;

class Context : public std::enable_shared_from_this<Context> {
 public:
  // Calls `work` with our GPU current on this thread. Once it has thrown DeviceError, that error
  // is thrown instead: a failed submission may have left any buffer half written.
  template <typename Work>
  auto use(const Work& work) {
    throw_earlier_failure();
    try {
      check(cudaSetDevice(kDeviceOrdinal), "select the GPU");
      return work();
    } catch (const DeviceError& error) {
      remember(error);
      throw;
    }
  }

  std::shared_ptr<Buffer> allocate(Index size);

  // Returns when the bytes have landed. Does not wait for `compute`.
  void store(std::uint8_t* destination, ConstBytes bytes);

  StagedStream compute{4 << 20};
  std::atomic<Index> bytes_to_device = 0;
  std::atomic<Index> held_bytes = 0;  // of the buffers on the card
  Index peak_bytes = 0;

 private:
  void throw_earlier_failure();
  void remember(const DeviceError& error);

  // There come to be as many as there are threads that store at once.
  std::unique_ptr<StagedStream> borrow_transfer_stream();

  Stream zeroing_ = make_stream();
  std::mutex mutex_;  // guards the rest
  std::optional<DeviceError> failure_;
  std::vector<std::unique_ptr<StagedStream>> idle_transfer_streams_;
};

// Where a range of one of our buffers starts on the GPU.
std::uint8_t* device_pointer(const Buffer& buffer, Index offset, Index length);

}  // namespace colibri::gpu::cuda
