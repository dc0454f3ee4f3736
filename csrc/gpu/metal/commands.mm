#include "gpu/metal/commands.h"

#include <unordered_set>

#include "core/errors.h"
#include "gpu/metal/shared_buffer.h"

namespace colibri::gpu::metal {
namespace {

// Metal aborts the process if an encoder is released unended, as an exception would leave it.
class EncodingScope {
 public:
  explicit EncodingScope(id<MTLCommandEncoder> encoder) : encoder_(encoder) {
    if (encoder == nil) {
      throw DeviceError("Metal could not make a command encoder");
    }
  }
  ~EncodingScope() { [encoder_ endEncoding]; }
  EncodingScope(const EncodingScope&) = delete;
  EncodingScope& operator=(const EncodingScope&) = delete;

 private:
  id<MTLCommandEncoder> encoder_;
};

id<MTLComputePipelineState> pipeline_for(const Pipelines& pipelines, const Launch& launch) {
  const auto found = pipelines.find(launch.kernel);
  if (found == pipelines.end()) {
    throw DeviceError(concat("there is no Metal kernel named ", launch.kernel));
  }
  id<MTLComputePipelineState> pipeline = found->second;
  if (launch.threads > pipeline.maxTotalThreadsPerThreadgroup) {
    throw DeviceError(concat("the kernel ", launch.kernel, " needs groups of ", launch.threads,
                             " threads, and this GPU allows it ",
                             pipeline.maxTotalThreadsPerThreadgroup));
  }
  return pipeline;
}

}  // namespace

// Each copy has its own encoder, since Metal promises to order encoders, and copies may overlap.
void Copy::encode(id<MTLCommandBuffer> commands) const {
  id<MTLBlitCommandEncoder> encoder = [commands blitCommandEncoder];
  const EncodingScope scope(encoder);
  [encoder copyFromBuffer:SharedBuffer::from(*source).handle()
             sourceOffset:0
                 toBuffer:SharedBuffer::from(*destination).handle()
        destinationOffset:offset
                     size:source->size()];
}

ComputePass::ComputePass(const Pipelines& pipelines, std::vector<Launch> launches) {
  std::unordered_set<const Buffer*> readable;
  std::unordered_set<const Buffer*> writable;
  for (Launch& launch : launches) {
    Dispatch dispatch;
    dispatch.pipeline = pipeline_for(pipelines, launch);
    for (const Binding& binding : launch.bindings) {
      dispatch.bound.push_back(SharedBuffer::from(*binding.buffer).handle());
    }
    for (const auto& buffer : launch.indirect) {
      const bool newly_read = readable.insert(buffer.get()).second;
      const bool newly_written = launch.writes_indirect && writable.insert(buffer.get()).second;
      if (newly_read || newly_written) {
        dispatch.newly_reached.push_back(SharedBuffer::from(*buffer).handle());
      }
    }
    dispatch.launch = std::move(launch);
    dispatches_.push_back(std::move(dispatch));
  }
}

void ComputePass::encode(id<MTLCommandBuffer> commands) const {
  id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
  const EncodingScope scope(encoder);
  for (const Dispatch& dispatch : dispatches_) {
    const Launch& launch = dispatch.launch;
    [encoder setComputePipelineState:dispatch.pipeline];
    [encoder setBytes:launch.arguments.data() length:launch.arguments.size() atIndex:0];
    for (std::size_t i = 0; i < dispatch.bound.size(); ++i) {
      [encoder setBuffer:dispatch.bound[i] offset:launch.bindings[i].offset atIndex:i + 1];
    }
    const auto usage = static_cast<MTLResourceUsage>(
        MTLResourceUsageRead | (launch.writes_indirect ? NSUInteger{MTLResourceUsageWrite} : 0));
    // This holds for the rest of the encoder.
    for (id<MTLBuffer> buffer : dispatch.newly_reached) {
      [encoder useResource:buffer usage:usage];
    }
    [encoder dispatchThreadgroups:MTLSize{launch.groups, 1, 1}
            threadsPerThreadgroup:MTLSize{launch.threads, 1, 1}];
  }
}

}  // namespace colibri::gpu::metal
