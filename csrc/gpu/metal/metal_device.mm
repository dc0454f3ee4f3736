// The Device interface on Apple's GPUs.
#import <Metal/Metal.h>

#include <algorithm>

#include "core/errors.h"
#include "core/process.h"
#include "gpu/device.h"
#include "gpu/metal/foundation.h"
#include "gpu/metal/pipelines.h"
#include "gpu/metal/queue.h"
#include "gpu/metal/shared_buffer.h"

namespace colibri::gpu {
namespace metal {
namespace {

// Metal does not count a GPU's cores, but its name tells the usual number.
Index cores_of(const std::string& name) {
  for (const auto& [tier, cores] : {std::pair{"Ultra", 64}, {"Max", 32}, {"Pro", 16}}) {
    if (name.find(tier) != std::string::npos) {
      return cores;
    }
  }
  return 10;
}

class MetalDevice : public Device {
 public:
  MetalDevice(id<MTLDevice> device, const Pipelines& pipelines)
      : device_(device), pipelines_(pipelines), queue_(device, residency_) {}

  std::string description() const override {
    return with_pool([&] { return concat("Metal (", text_of(device_.name), ")"); });
  }

  Counters counters() const override {
    Counters counters = queue_.counters();
    counters["bytes_to_device"] = bytes_to_device_;
    counters["bytes_from_device"] = bytes_from_device_;
    return counters;
  }

  MemoryLimits memory_limits() const override {
    return with_pool([&] { return memory_limits_of(device_); });
  }

  Traits traits() const override {
    Traits traits{cores_of(description()), {}};
    for (const auto& refused : pipelines_.refused) {
      traits.lacking.insert(refused.first);
    }
    return traits;
  }

  Facts facts() const override {
    return with_pool([&] {
      Facts facts{{"working set bytes", concat(device_.recommendedMaxWorkingSetSize)},
                  {"largest buffer bytes", concat(device_.maxBufferLength)},
                  {"threadgroup bytes", concat(device_.maxThreadgroupMemoryLength)},
                  {"residency sets", residency_->is_supported() ? "yes" : "no"},
                  {"compiler", pipelines_.warnings}};
      for (const auto& [name, pipeline] : pipelines_.built) {
        facts[name] = concat([pipeline maxTotalThreadsPerThreadgroup], " threads, ",
                             [pipeline staticThreadgroupMemoryLength], " threadgroup bytes");
      }
      for (const auto& [name, reason] : pipelines_.refused) {
        facts[name] = "left out: " + reason;
      }
      return facts;
    });
  }

  std::shared_ptr<Buffer> allocate(Index size) override {
    queue_.throw_if_failed();
    return with_pool([&] {
      return owned_by_this_process(std::make_unique<SharedBuffer>(device_, size, residency_));
    });
  }

  std::unique_ptr<CommandList> prepare(std::vector<Launch> launches) override;

  void submit(const std::shared_ptr<const ComputePass>& pass) {
    with_pool([&] { queue_.commit(pass); });
  }

  void upload(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) override {
    SharedBuffer::from(*buffer).check_range(offset, std::ssize(bytes));
    with_pool([&] {
      // Metal does not order the CPU against the GPU, so behind unfinished work the GPU must copy.
      if (queue_.idle() || bytes.empty()) {
        buffer->store(offset, bytes);
      } else if (offset % kCopyAlignment == 0 && std::ssize(bytes) % kCopyAlignment == 0) {
        std::shared_ptr<Buffer> staging =
            std::make_shared<SharedBuffer>(device_, std::ssize(bytes));
        staging->store(0, bytes);
        queue_.defer({std::move(staging), buffer, offset});
      } else {
        // The GPU cannot copy these. A step never sends such bytes: its tensors are whole words.
        queue_.wait();
        buffer->store(offset, bytes);
      }
    });
    bytes_to_device_ += std::ssize(bytes);
  }

  void download(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) override {
    SharedBuffer::from(*buffer).check_range(offset, std::ssize(bytes));
    wait();
    std::copy_n(buffer->host() + offset, bytes.size(), bytes.begin());
    bytes_from_device_ += std::ssize(bytes);
  }

  void wait() override {
    with_pool([&] { queue_.wait(); });
  }

 private:
  id<MTLDevice> device_;
  const Pipelines& pipelines_;
  std::shared_ptr<Residency> residency_ = std::make_shared<Residency>(device_);
  Queue queue_;
  Index bytes_to_device_ = 0;
  Index bytes_from_device_ = 0;
};

class MetalCommandList : public CommandList {
 public:
  MetalCommandList(std::shared_ptr<MetalDevice> device, std::shared_ptr<const ComputePass> pass)
      : device_(std::move(device)), pass_(std::move(pass)) {}

  ~MetalCommandList() override {
    @autoreleasepool {
      pass_.reset();
    }
  }

  void submit() override { device_->submit(pass_); }

 private:
  std::shared_ptr<MetalDevice> device_;
  std::shared_ptr<const ComputePass> pass_;
};

std::unique_ptr<CommandList> MetalDevice::prepare(std::vector<Launch> launches) {
  queue_.throw_if_failed();
  return with_pool([&] {
    auto pass = std::make_shared<const ComputePass>(pipelines_, std::move(launches));
    auto self = std::static_pointer_cast<MetalDevice>(shared_from_this());
    return std::make_unique<MetalCommandList>(std::move(self), std::move(pass));
  });
}

void check_family(id<MTLDevice> device) {
  // No device claims Metal 3, which brought gpuAddress, before macOS 13.
  if (![device supportsFamily:MTLGPUFamilyApple7] || ![device supportsFamily:MTLGPUFamilyMetal3]) {
    throw DeviceError(concat("the Metal backend needs an Apple M1 or later and macOS 13 or later, ",
                             "and this GPU is ", text_of(device.name)));
  }
}

void check_simd_width(const Pipelines& pipelines) {
  for (const auto& [name, pipeline] : pipelines.built) {
    const NSUInteger width = [pipeline threadExecutionWidth];
    if (width != kSimdWidth) {
      throw DeviceError(concat("the kernel ", name, " needs simdgroups of ", kSimdWidth,
                               " threads, and this GPU gives it ", width));
    }
  }
}

}  // namespace
}  // namespace metal

std::shared_ptr<Device> open_metal_device() {
  return metal::with_pool([] {
    id<MTLDevice> device = metal::system_device();
    metal::check_family(device);
    const metal::Pipelines& pipelines = metal::system_pipelines();
    metal::check_simd_width(pipelines);
    return std::make_shared<metal::MetalDevice>(device, pipelines);
  });
}

}  // namespace colibri::gpu
