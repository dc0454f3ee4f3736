#include "gpu/metal/pipelines.h"

#include "core/errors.h"
#include "gpu/device.h"
#include "gpu/metal/foundation.h"

namespace colibri::gpu {

// Written at build time by cmake/translate_metal.py. The names end in nullptr.
extern const char kMetalSource[];
extern const char* const kMetalKernelNames[];

namespace metal {
namespace {

// Warnings set an NSError too, so here and below only a nil result means failure.
id<MTLLibrary> compile_library(id<MTLDevice> device) {
  MTLCompileOptions* options = [MTLCompileOptions new];
  // The default version follows the SDK that we were linked with.
  options.languageVersion = MTLLanguageVersion3_0;
  options.fastMathEnabled = NO;
  NSString* source = [NSString stringWithUTF8String:kMetalSource];
  NSError* error = nil;
  id<MTLLibrary> library = [device newLibraryWithSource:source options:options error:&error];
  if (library == nil) {
    throw DeviceError(concat("Metal could not compile the kernels: ", reason_of(error)));
  }
  return library;
}

id<MTLComputePipelineState> build_pipeline(id<MTLDevice> device, id<MTLLibrary> library,
                                           const char* name) {
  id<MTLFunction> function = [library newFunctionWithName:[NSString stringWithUTF8String:name]];
  if (function == nil) {
    throw DeviceError(concat("the compiled Metal library lacks the kernel ", name));
  }
  NSError* error = nil;
  id<MTLComputePipelineState> pipeline = [device newComputePipelineStateWithFunction:function
                                                                               error:&error];
  if (pipeline == nil) {
    throw DeviceError(concat("Metal could not build the kernel ", name, ": ", reason_of(error)));
  }
  return pipeline;
}

Pipelines build_pipelines(id<MTLDevice> device) {
  id<MTLLibrary> library = compile_library(device);
  Pipelines pipelines;
  for (const char* const* name = kMetalKernelNames; *name != nullptr; ++name) {
    pipelines.emplace(*name, build_pipeline(device, library, *name));
  }
  return pipelines;
}

}  // namespace

id<MTLDevice> system_device() {
  id<MTLDevice> current = MTLCreateSystemDefaultDevice();
  if (current == nil) {
    throw DeviceError(
        "macOS offers this process no Metal device, as happens in sandboxes and on some headless "
        "machines");
  }
  // The default may change with the displays, but pipelines belong to the device that built them.
  static id<MTLDevice> const first = current;
  return first;
}

const Pipelines& system_pipelines() {
  id<MTLDevice> device = system_device();
  static const Pipelines pipelines = build_pipelines(device);
  return pipelines;
}

}  // namespace metal

std::vector<std::string> compile_metal_kernels() {
  return metal::with_pool([] {
    std::vector<std::string> names;
    for (const auto& entry : metal::system_pipelines()) {
      names.push_back(entry.first);
    }
    return names;
  });
}

}  // namespace colibri::gpu
