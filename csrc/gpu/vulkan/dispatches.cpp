#include "gpu/vulkan/dispatches.h"

#include <algorithm>
#include <cstring>

#include "gpu/hazards.h"

namespace colibri::gpu::vulkan {

Dispatches::Dispatches(std::vector<Launch> launches, const std::vector<PipelineKey>& keys,
                       const std::vector<VkPipeline>& compiled,
                       std::shared_ptr<Pipelines> pipelines, const Buffers& buffers,
                       Allocator& allocator)
    : context_(buffers.context),
      pipelines_(std::move(pipelines)),
      launches_(std::move(launches)),
      record_stride_(
          round_up(kMostRecordBytes, context_->gpu.limits().minUniformBufferOffsetAlignment)),
      records_(launches_.size() * record_stride_) {
  Hazards hazards;
  for (std::size_t index = 0; index < launches_.size(); ++index) {
    const Launch& launch = launches_[index];
    const Shader& shader = *keys[index].shader;
    std::uint8_t* field = &records_[index * record_stride_];
    std::vector<bool> written;
    for (std::uint32_t i = 0; i < shader.bindings; ++i) {
      const auto& [buffer, offset] = launch.bindings[i];
      const std::uint64_t address = buffers.block_of(*buffer, offset, 0).address + offset;
      std::memcpy(field, &address, sizeof address);
      field += sizeof address;
      written.push_back(shader.written >> i & 1);
    }
    std::copy_n(launch.arguments.begin(), shader.argument_bytes, field);
    steps_.push_back({compiled[index], pipelines_->pushes(shader) ? shader.record_bytes() : 0,
                      hazards.admit(launch, written)});
  }
  if (std::ranges::any_of(steps_, [](const Step& step) { return step.pushed_bytes == 0; })) {
    uniforms_ = allocator.allocate(std::ssize(records_));
    make_descriptor_set();
  }
}

void Dispatches::upload_records(Copier& copier) const {
  if (!uniforms_) {
    return;
  }
  if (uniforms_->host != nullptr) {
    std::ranges::copy(records_, uniforms_->host);
  } else {
    copier.upload(uniforms_->start, records_);
  }
}

Index Dispatches::record(const Portion& portion, VkCommandBuffer commands) const {
  constexpr auto kCompute = VK_PIPELINE_BIND_POINT_COMPUTE;
  const VkPipelineLayout layout = pipelines_->layout();
  const std::uint32_t grid_width = context_->gpu.limits().maxComputeWorkGroupCount[0];
  full_barrier(commands);
  Index barriers = 0;
  VkPipeline bound = nullptr;
  for (const auto& [index, first_group, groups] : portion.pieces) {
    const Step& step = steps_[index];
    if (bound != nullptr && !step.independent && first_group == 0) {
      barrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
              VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
              VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
      ++barriers;
    }
    if (std::exchange(bound, step.pipeline) != step.pipeline) {
      vk.CmdBindPipeline(commands, kCompute, bound);
    }
    const std::uint32_t offset = index * record_stride_;
    if (step.pushed_bytes > 0) {
      vk.CmdPushConstants(commands, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, step.pushed_bytes,
                          &records_[offset]);
    } else {
      vk.CmdBindDescriptorSets(commands, kCompute, layout, 0, 1, &descriptor_set_, 1, &offset);
    }
    for (std::uint32_t group = first_group, end = first_group + groups; group < end;) {
      const std::uint32_t count = std::min(end - group, grid_width - group % grid_width);
      vk.CmdDispatchBase(commands, group % grid_width, group / grid_width, 0, count, 1, 1);
      group += count;
    }
  }
  return barriers;
}

void Dispatches::make_descriptor_set() {
  constexpr auto kType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC;
  const VkDescriptorPoolSize one{kType, 1};
  descriptor_pool_ = context_->make(vk.CreateDescriptorPool, vk.DestroyDescriptorPool,
                                    {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                     .maxSets = 1,
                                     .poolSizeCount = 1,
                                     .pPoolSizes = &one},
                                    "make a descriptor pool");
  const VkDescriptorSetLayout layout = pipelines_->set_layout();
  const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                         .descriptorPool = descriptor_pool_.get(),
                                         .descriptorSetCount = 1,
                                         .pSetLayouts = &layout};
  context_->check(vk.AllocateDescriptorSets(context_->device, &info, &descriptor_set_),
                  "make a descriptor set");
  const VkDescriptorBufferInfo first{uniforms_->start.buffer, uniforms_->start.offset,
                                     kMostRecordBytes};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = descriptor_set_,
                                   .descriptorCount = 1,
                                   .descriptorType = kType,
                                   .pBufferInfo = &first};
  vk.UpdateDescriptorSets(context_->device, 1, &write, 0, nullptr);
}

}  // namespace colibri::gpu::vulkan
