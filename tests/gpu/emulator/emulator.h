// Runs kernels that were translated from Metal to C++, on the calling thread.
//
// A kernel that breaks a rule of the GPU's model is a bug: the emulator says which rule, where, and
// aborts the process, as a sanitizer would.
#pragma once

#include <cstddef>
#include <cstdint>

#define COLIBRI_EMULATOR_EXPORT __attribute__((visibility("default")))

namespace emulator {

inline constexpr std::uint32_t kBufferIndices = 31;
inline constexpr std::uint32_t kSimdWidth = 32;
inline constexpr std::uint32_t kMaxThreads = 1024;

// What a kernel's signature says of one buffer index.
struct BufferInfo {
  bool used;
  bool written;           // bound as `device` without const
  std::size_t size;       // bytes of the type that is pointed or referred to
  std::size_t alignment;  // of that type
};

struct ThreadPosition {
  std::uint32_t group;
  std::uint32_t thread;  // in the group
};

struct KernelInfo {
  const char* name;
  void (*entry)(void* const* bindings, ThreadPosition position);  // runs one thread
  BufferInfo buffers[kBufferIndices];
  std::size_t threadgroup_bytes;
  void (*poison_threadgroup_memory)();
};

struct KernelTable {
  const KernelInfo* kernels;
  std::size_t count;
};

// Runs `groups` threadgroups of `threads` threads (whole simdgroups) to their end. `bindings` holds
// an address for each used buffer index. `reversed` runs groups and threads from last to first.
// Several host threads may dispatch at once; they take turns. Returns how often threads stopped or
// ended, which is a measure of the work.
COLIBRI_EMULATOR_EXPORT std::uint64_t dispatch(const KernelInfo& kernel,
                                               void* const bindings[kBufferIndices],
                                               std::uint32_t groups, std::uint32_t threads,
                                               bool reversed);

// What follows is for the translated kernels.

struct CallSite {
  const char* file;
  int line;
};

COLIBRI_EMULATOR_EXPORT void threadgroup_barrier(CallSite site);

// Every lane of the simdgroup offers `bits`, and receives those of lane `source`.
COLIBRI_EMULATOR_EXPORT std::uint32_t shuffle(std::uint32_t bits, std::uint32_t source,
                                              CallSite site);

COLIBRI_EMULATOR_EXPORT std::uint32_t current_lane();

// Counts the shuffles that a simdgroup has finished.
COLIBRI_EMULATOR_EXPORT std::uint32_t current_round();

// Every lane of the simdgroup must give the same addresses between two stops. It is no stop itself.
COLIBRI_EMULATOR_EXPORT void require_uniform(std::uintptr_t address, CallSite site);

}  // namespace emulator

// Defined by each translated module.
extern "C" COLIBRI_EMULATOR_EXPORT const emulator::KernelTable* colibri_kernel_table();
