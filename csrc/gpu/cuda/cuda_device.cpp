// The Device of an NVIDIA GPU. All work goes in order through one stream.
#include <utility>

#include "gpu/cuda/busy_clock.h"
#include "gpu/cuda/context.h"
#include "gpu/cuda/launch_list.h"
#include "gpu/cuda/uploader.h"
#include "gpu/device.h"

namespace colibri::gpu {
namespace cuda {
namespace {

// CUDA counts 12.4 as 12040.
std::string version_name(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

// Makes the GPU current, and returns its properties.
cudaDeviceProp select_gpu() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "ask for the driver");
  if (driver == 0) {
    throw DeviceError("CUDA cannot start: no NVIDIA driver is installed");
  }
  const cudaError_t status = cudaSetDevice(kDeviceOrdinal);
  if (status == cudaErrorInsufficientDriver) {
    throw DeviceError(concat("CUDA cannot start: the NVIDIA driver supports CUDA ",
                             version_name(driver), ", but colibri was built with ",
                             version_name(CUDART_VERSION)));
  }
  check(status, "open a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, kDeviceOrdinal), "describe the GPU");
  return properties;
}

// CUDA would load each at its first launch, when the weights may have taken all the memory.
std::vector<Kernel> load_kernels(const cudaDeviceProp& gpu) {
  std::vector<Kernel> kernels = compiled_kernels();
  for (Kernel& kernel : kernels) {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel.function);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      throw DeviceError(concat("this build of colibri has no kernels for the ", gpu.name,
                               gpu.major * 10 + gpu.minor < 75
                                   ? ", which is older than Turing (RTX 20)"
                                   : ": run `pip install .` again on this machine"));
    }
    check(status, "load the kernels");
    kernel.can_overlap = attributes.ptxVersion >= 90;
  }
  return kernels;
}

class CudaDevice : public Device {
 public:
  explicit CudaDevice(const cudaDeviceProp& gpu) : gpu_(gpu), kernels_(load_kernels(gpu)) {}

  std::string description() const override { return concat("CUDA (", gpu_.name, ")"); }

  Counters counters() const override {
    return {{"command_buffers", submissions_},
            {"waits", waits_},
            {"bytes_to_device", context_->bytes_to_device.load()},
            {"bytes_from_device", bytes_from_device_},
            {"peak_vram_bytes", context_->peak_bytes},
            {"gpu_busy_ns", clock_.nanoseconds()}};
  }

  MemoryLimits memory_limits() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    context_->use([&] { check(cudaMemGetInfo(&free, &total), "measure its memory"); });
    return {static_cast<Index>(free), static_cast<Index>(total), /*unified=*/false};
  }

  Traits traits() const override { return {gpu_.multiProcessorCount, {}}; }

  Facts facts() const override {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "ask for the driver");
    Facts facts{{"compute capability", concat(gpu_.major, ".", gpu_.minor)},
                {"driver", version_name(driver)},
                {"toolkit", version_name(CUDART_VERSION)},
                {"memory bytes", concat(gpu_.totalGlobalMem)},
                {"threadgroup bytes", concat(gpu_.sharedMemPerBlock)}};
    for (const Kernel& kernel : kernels_) {
      cudaFuncAttributes own{};
      context_->use(
          [&] { check(cudaFuncGetAttributes(&own, kernel.function), "describe a kernel"); });
      facts[kernel.name] =
          concat(own.maxThreadsPerBlock, " threads, ", own.sharedSizeBytes, " threadgroup bytes, ",
                 own.numRegs, " registers, from PTX for ", own.ptxVersion);
    }
    return facts;
  }

  std::shared_ptr<Buffer> allocate(Index size) override { return context_->allocate(size); }

  std::shared_ptr<Buffer> allocate_pinned(Index size) override {
    return cuda::allocate_pinned(context_, size);
  }

  std::unique_ptr<Uploader> make_uploader() override { return cuda::make_uploader(context_); }

  std::unique_ptr<CommandList> prepare(std::vector<Launch> launches) override;

  void upload(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) override {
    if (buffer->host() != nullptr) {  // pinned, and so filled without the card
      return buffer->store(offset, bytes);
    }
    std::uint8_t* destination = device_pointer(*buffer, offset, std::ssize(bytes));
    context_->use([&] { context_->compute.upload(destination, bytes); });
    context_->bytes_to_device += std::ssize(bytes);
    unfinished_ = true;
  }

  void download(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) override {
    const std::uint8_t* source = device_pointer(*buffer, offset, std::ssize(bytes));
    context_->use([&] { context_->compute.download(source, bytes); });
    bytes_from_device_ += std::ssize(bytes);
    count_wait();
  }

  void wait() override {
    context_->use([&] { context_->compute.wait(); });
    count_wait();
  }

 private:
  class CudaCommandList;

  template <typename Enqueue>
  void submit(const Enqueue& enqueue) {
    const cudaStream_t stream = context_->compute.get();
    clock_.time(stream, [&] { enqueue(stream); });
    ++submissions_;
    unfinished_ = true;
  }

  void count_wait() {
    if (std::exchange(unfinished_, false)) {
      ++waits_;
    }
  }

  cudaDeviceProp gpu_;
  std::vector<Kernel> kernels_;
  std::shared_ptr<Context> context_ = std::make_shared<Context>();
  mutable BusyClock clock_;
  bool unfinished_ = false;  // work has been queued since the last wait
  Index submissions_ = 0;
  Index waits_ = 0;
  Index bytes_from_device_ = 0;
};

// Making a graph costs more than launching its kernels, so it waits for a second submission.
class CudaDevice::CudaCommandList : public CommandList {
 public:
  CudaCommandList(std::shared_ptr<CudaDevice> device, std::vector<Launch> launches)
      : device_(std::move(device)), launches_(std::move(launches), device_->kernels_) {}

  void submit() override {
    device_->context_->use([&] {
      if (std::exchange(submitted_, true)) {
        replay();
      } else {
        device_->submit([&](cudaStream_t stream) { launches_.enqueue(stream); });
      }
    });
  }

 private:
  void replay() {
    if (!graph_) {
      graph_ = launches_.make_graph();
    }
    device_->submit(
        [&](cudaStream_t stream) { check(cudaGraphLaunch(graph_.get(), stream), "run a graph"); });
  }

  std::shared_ptr<CudaDevice> device_;
  LaunchList launches_;
  ExecutableGraph graph_;  // CUDA lets it finish if it is destroyed while it runs
  bool submitted_ = false;
};

std::unique_ptr<CommandList> CudaDevice::prepare(std::vector<Launch> launches) {
  auto self = std::static_pointer_cast<CudaDevice>(shared_from_this());
  return context_->use(
      [&] { return std::make_unique<CudaCommandList>(self, std::move(launches)); });
}

}  // namespace
}  // namespace cuda

std::shared_ptr<Device> open_cuda_device() {
  return std::make_shared<cuda::CudaDevice>(cuda::select_gpu());
}

}  // namespace colibri::gpu
