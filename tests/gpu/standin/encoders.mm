// Encoders: they check each command as it is given, and record it for later.
#include <array>
#include <cstring>
#include <vector>

#include "misuse.h"
#include "objects.h"

using standin::Allocation;
using standin::expect;

namespace {

constexpr NSUInteger kInlineBytesLimit = 4096;
constexpr NSUInteger kCopyAlignment = 4;  // on macOS

// What one buffer index holds: a place in a buffer, bytes given by value, or nothing.
struct Slot {
  std::shared_ptr<Allocation> memory;
  NSUInteger offset = 0;
  std::vector<std::uint8_t> bytes;

  std::size_t length() const { return memory ? memory->length() - offset : bytes.size(); }
};

// useResource: does not retain.
struct UsedResource {
  std::weak_ptr<Allocation> memory;
  bool writable;
};

struct Dispatch {
  const emulator::KernelInfo* kernel;
  std::uint32_t groups;
  std::uint32_t threads;
  std::vector<std::pair<NSUInteger, Slot>> slots;  // those that the kernel declares, by index
  std::vector<UsedResource> resources;

  double operator()();
};

double Dispatch::operator()() {
  std::vector<standin::Grant> grants;
  void* addresses[emulator::kBufferIndices] = {};
  for (auto& [index, slot] : slots) {
    addresses[index] = slot.memory ? slot.memory->gpu_view() + slot.offset : slot.bytes.data();
    if (slot.memory) {
      grants.push_back({slot.memory, kernel->buffers[index].written});
    }
  }
  for (const UsedResource& resource : resources) {
    grants.push_back({resource.memory.lock(), resource.writable});
    expect(grants.back().memory != nullptr, "a buffer passed to useResource: was released before ",
           kernel->name, " ran");
  }
  for (const standin::Grant& grant : grants) {
    expect(grant.memory->was_wired || !standin::has_residency_sets(), kernel->name,
           " used a buffer that no residency set has wired, which would be many times slower");
  }
  const char* broken = std::getenv("COLIBRI_STANDIN_BROKEN_KERNEL");
  std::uint64_t steps = std::uint64_t{groups} * threads;
  if (!standin::setting("COLIBRI_STANDIN_HOLLOW") &&
      !(broken && std::strcmp(broken, kernel->name) == 0)) {
    const bool reversed = standin::setting("COLIBRI_EMULATOR_REVERSED");
    standin::run_confined(kernel->name, grants, [&] {
      steps = emulator::dispatch(*kernel, addresses, groups, threads, reversed);
    });
  }
  return steps * standin::setting("COLIBRI_STANDIN_STEP_SECONDS", 1e-10);
}

std::shared_ptr<Allocation> memory_of(id<MTLResource> buffer) {
  expect(buffer != nil, "an encoder was given a nil buffer");
  return static_cast<StandinBuffer*>(buffer)->memory;
}

void check_copied_range(const Allocation& memory, NSUInteger offset, NSUInteger size) {
  expect(offset <= memory.length() && size <= memory.length() - offset, "a copy of ", size,
         " bytes at ", offset, " overruns a buffer of ", memory.length());
  expect(size > 0 && size % kCopyAlignment == 0 && offset % kCopyAlignment == 0, "a copy of ", size,
         " bytes at ", offset, " is not in whole words");
}

void check_grid(const char* kernel, MTLSize groups, MTLSize threads, NSUInteger most_threads) {
  expect(groups.height == 1 && groups.depth == 1 && threads.height == 1 && threads.depth == 1,
         kernel, " was given a grid that is not one-dimensional");
  expect(groups.width > 0 && threads.width > 0, kernel, " was given an empty grid");
  expect(threads.width <= most_threads, kernel, " was given ", threads.width,
         " threads, more than maxTotalThreadsPerThreadgroup");
  expect(threads.width % emulator::kSimdWidth == 0, kernel, " was given a partial simdgroup");
  expect(groups.width <= UINT32_MAX, kernel, " was given more groups than a uint counts");
}

void check_slot(const emulator::KernelInfo& kernel, NSUInteger index, const Slot& slot) {
  const emulator::BufferInfo& declared = kernel.buffers[index];
  expect(slot.length() > 0, kernel.name, " has nothing bound at index ", index);
  expect(slot.length() >= declared.size, kernel.name, " needs ", declared.size, " bytes at index ",
         index, ", got ", slot.length());
  expect(slot.offset % declared.alignment == 0, kernel.name, " needs an offset aligned to ",
         declared.alignment, " at index ", index, ", got ", slot.offset);
  expect(slot.memory || !declared.written, kernel.name, " writes to setBytes: at index ", index);
}

}  // namespace

@interface StandinEncoder ()
// Aborts once the encoder has ended.
- (void)checkOpen;
- (void)record:(standin::Command)command;
@end

@implementation StandinEncoder {
  StandinCommandBuffer* _commands;  // nil once ended
}

- (instancetype)initWithCommandBuffer:(StandinCommandBuffer*)commands {
  self = [super init];
  _commands = commands;
  return self;
}

- (void)dealloc {
  expect(_commands == nil, "an encoder was released without endEncoding");
}

- (void)checkOpen {
  expect(_commands != nil, "an encoder was used after endEncoding");
}

- (void)record:(standin::Command)command {
  [self checkOpen];
  [_commands record:std::move(command)];
}

- (void)endEncoding {
  [self checkOpen];
  [_commands encoderDidEnd];
  _commands = nil;
}

@end

@implementation StandinBlitEncoder

- (void)copyFromBuffer:(id<MTLBuffer>)source
          sourceOffset:(NSUInteger)sourceOffset
              toBuffer:(id<MTLBuffer>)destination
     destinationOffset:(NSUInteger)destinationOffset
                  size:(NSUInteger)size {
  const std::shared_ptr<Allocation> from = memory_of(source);
  const std::shared_ptr<Allocation> to = memory_of(destination);
  check_copied_range(*from, sourceOffset, size);
  check_copied_range(*to, destinationOffset, size);
  const bool apart =
      sourceOffset + size <= destinationOffset || destinationOffset + size <= sourceOffset;
  expect(from != to || apart, "a copy overlaps itself");
  const auto copy = [from, to, sourceOffset, destinationOffset, size] {
    std::memcpy(to->cpu_view() + destinationOffset, from->cpu_view() + sourceOffset, size);
    return 0.0;
  };
  [self record:copy];
}

@end

@implementation StandinComputeEncoder {
  const emulator::KernelInfo* _kernel;
  NSUInteger _mostThreads;
  std::array<Slot, emulator::kBufferIndices> _slots;
  std::vector<UsedResource> _resources;
}

- (void)bind:(Slot)slot atIndex:(NSUInteger)index {
  [self checkOpen];
  expect(index < _slots.size(), "buffer indices end at 30, got ", index);
  _slots[index] = std::move(slot);
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  [self checkOpen];
  expect(state != nil, "an encoder was given a nil pipeline");
  _kernel = static_cast<StandinPipeline*>(state)->kernel;
  _mostThreads = state.maxTotalThreadsPerThreadgroup;
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  const Slot slot{memory_of(buffer), offset, {}};
  expect(offset < slot.memory->length(), "the offset ", offset, " is outside a buffer of ",
         slot.memory->length(), " bytes");
  [self bind:slot atIndex:index];
}

- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  expect(bytes != nullptr && length > 0, "setBytes: was given no bytes");
  expect(length < kInlineBytesLimit, "setBytes: is for less than 4 KB, got ", length);
  const auto* first = static_cast<const std::uint8_t*>(bytes);
  const Slot slot{nullptr, 0, {first, first + length}};
  [self bind:slot atIndex:index];
}

- (void)useResource:(id<MTLResource>)resource usage:(MTLResourceUsage)usage {
  [self checkOpen];
  _resources.push_back({memory_of(resource), (usage & MTLResourceUsageWrite) != 0});
}

- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)threads {
  expect(_kernel != nullptr, "a dispatch came before setComputePipelineState:");
  check_grid(_kernel->name, groups, threads, _mostThreads);
  Dispatch dispatch{.kernel = _kernel,
                    .groups = static_cast<std::uint32_t>(groups.width),
                    .threads = static_cast<std::uint32_t>(threads.width),
                    .slots = {},
                    .resources = _resources};
  for (NSUInteger index = 0; index < _slots.size(); ++index) {
    if (_kernel->buffers[index].used) {
      check_slot(*_kernel, index, _slots[index]);
      dispatch.slots.emplace_back(index, _slots[index]);
    }
  }
  [self record:std::move(dispatch)];
}

@end
