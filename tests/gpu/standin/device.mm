// The device, and the objects that it makes and that hold no work: buffers, libraries, pipelines.
#include <unistd.h>

#include <cstring>
#include <span>
#include <string_view>

#include "compiler.h"
#include "misuse.h"
#include "objects.h"

using standin::expect;

namespace {

constexpr NSUInteger kMaxBufferLength = 64 << 20;  // far below a Mac's, so that tests meet it
constexpr std::size_t kMaxThreadgroupBytes = 32 << 10;

void report(NSError* __autoreleasing* error, const std::string& text) {
  if (error != nullptr) {
    *error = [StandinError errorWithText:text];
  }
}

}  // namespace

bool standin::is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

@implementation MTLCompileOptions

- (instancetype)init {
  self = [super init];
  _fastMathEnabled = YES;
  return self;
}

@end

@implementation StandinBuffer

- (void*)contents {
  return memory->cpu_view();
}

- (uint64_t)gpuAddress {
  return reinterpret_cast<uintptr_t>(memory->gpu_view());
}

@end

@implementation StandinFunction
@end

@implementation StandinLibrary

- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  for (const emulator::KernelInfo& kernel : std::span(table->kernels, table->count)) {
    if (std::strcmp(kernel.name, name.UTF8String) == 0) {
      StandinFunction* function = [StandinFunction new];
      function->kernel = &kernel;
      return function;
    }
  }
  return nil;
}

@end

@implementation StandinPipeline

- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return standin::kMaxThreadsPerGroup;
}

- (NSUInteger)threadExecutionWidth {
  return emulator::kSimdWidth;
}

@end

@interface StandinDevice : NSObject <MTLDevice>
@end

@implementation StandinDevice

- (NSString*)name {
  return [NSString stringWithUTF8String:"emulated on the CPU"];
}

- (BOOL)hasUnifiedMemory {
  return YES;
}

- (uint64_t)recommendedMaxWorkingSetSize {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 3 * 2;
}

- (NSUInteger)maxBufferLength {
  return kMaxBufferLength;
}

- (NSUInteger)currentAllocatedSize {
  return standin::Allocation::total_bytes();
}

- (BOOL)supportsFamily:(MTLGPUFamily)family {
  return family == MTLGPUFamilyApple7 || family == MTLGPUFamilyMetal3;
}

- (id<MTLCommandQueue>)newCommandQueueWithMaxCommandBufferCount:(NSUInteger)count {
  return [[StandinQueue alloc] initWithCapacity:count];
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  expect(options == MTLResourceStorageModeShared, "only shared, tracked buffers are modelled");
  if (length == 0 || length > kMaxBufferLength) {
    return nil;
  }
  StandinBuffer* buffer = [StandinBuffer new];
  buffer->memory = standin::Allocation::create(length);
  return buffer->memory ? buffer : nil;
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error {
  expect(options != nil && options.languageVersion == MTLLanguageVersion3_0,
         "languageVersion was left to follow the SDK");
  expect(!options.fastMathEnabled, "fast math was left on");
  const standin::Compilation compilation = standin::compile(source.UTF8String);
  if (compilation.table == nullptr) {
    report(error, compilation.errors);
    return nil;
  }
  report(error, "warning: a library that compiles may set the error too");
  StandinLibrary* library = [StandinLibrary new];
  library->table = compilation.table;
  return library;
}

- (id<MTLComputePipelineState>)newComputePipelineStateWithFunction:(id<MTLFunction>)function
                                                             error:(NSError**)error {
  expect(function != nil, "a pipeline was asked for a nil function");
  const emulator::KernelInfo* kernel = static_cast<StandinFunction*>(function)->kernel;
  if (kernel->threadgroup_bytes > kMaxThreadgroupBytes) {
    report(error, "it needs more than 32 KB of threadgroup memory");
    return nil;
  }
  StandinPipeline* pipeline = [StandinPipeline new];
  pipeline->kernel = kernel;
  return pipeline;
}

@end

id<MTLDevice> MTLCreateSystemDefaultDevice() {
  return standin::is_switched_on("COLIBRI_STANDIN_NO_DEVICE") ? nil : [StandinDevice new];
}
