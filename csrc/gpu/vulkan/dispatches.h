// Launches in the form that Vulkan takes, to be recorded into command buffers.
#pragma once

#include "gpu/pacer.h"
#include "gpu/vulkan/buffers.h"
#include "gpu/vulkan/pipelines.h"

namespace colibri::gpu::vulkan {

// Keeps alive all that its commands use.
class Dispatches {
 public:
  // `keys` and `compiled` go with the launches, one each.
  Dispatches(std::vector<Launch> launches, const std::vector<PipelineKey>& keys,
             const std::vector<VkPipeline>& compiled, std::shared_ptr<Pipelines> pipelines,
             const Buffers& buffers, Allocator& allocator);

  std::span<const Launch> launches() const { return launches_; }

  // Once, before any of its commands run.
  void upload_records(Copier& copier) const;

  // The commands wait for all before them. Returns the number of barriers among them.
  Index record(const Portion& portion, VkCommandBuffer commands) const;

 private:
  struct Step {
    VkPipeline pipeline;
    std::uint32_t pushed_bytes;  // of its record, or 0 if it reads the uniform buffer
    bool independent;            // of the launches since the last barrier
  };

  void make_descriptor_set();

  std::shared_ptr<Context> context_;
  std::shared_ptr<Pipelines> pipelines_;
  std::vector<Launch> launches_;
  std::vector<Step> steps_;
  std::uint32_t record_stride_;  // bytes
  std::vector<std::uint8_t> records_;
  std::unique_ptr<Block> uniforms_;  // the records, on the GPU; null if all are pushed
  Owned<VkDescriptorPool> descriptor_pool_;
  VkDescriptorSet descriptor_set_ = nullptr;
};

}  // namespace colibri::gpu::vulkan
