// The kernels of metal/ as SPIR-V, and what a launch must give them. The build makes the table.
#pragma once

#include <cstdint>
#include <span>

#include "gpu/device.h"

namespace colibri::gpu::vulkan {

// Each has its own modules, since a module may not name a feature that its device lacks.
enum class Variant {
  kPlain,
  kMatrices,  // on cooperative matrices of 16 by 16 by 16, for the kernels that have tiles
  kCareful,   // for the others: it flushes denormals itself, and computes an unfused fma in float64
};

// A launch's record is the uniform buffer at set 0 and binding 0, in the scalar layout. It has the
// addresses of buffer(1), buffer(2) and so on, and then the arguments.
inline constexpr std::uint32_t kMostRecordBytes = 16 * sizeof(std::uint64_t) + kMaxArgumentBytes;

// The specialization constants, in the order of their ids.
struct Specialization {
  std::uint32_t threads;
  std::uint32_t subgroup_size;  // the least that the pipeline may get
  std::uint32_t findings;       // of the probe
  std::uint32_t format;         // the argument at `format_offset`, or 0
  std::uint32_t grid_width;     // a threadgroup's number is x + y * this
};

struct Shader {
  std::uint32_t record_bytes() const { return bindings * sizeof(std::uint64_t) + argument_bytes; }

  const char* name;
  Variant variant;
  std::span<const std::uint32_t> words;  // with the entry point "main"
  std::uint32_t argument_bytes;
  std::uint32_t bindings;  // from buffer(1) on
  std::uint32_t written;   // bit i is set if it may write buffer(i + 1)
  std::uint32_t threadgroup_bytes;
  std::uint32_t exchange_bytes;  // more of those for each thread, with subgroups smaller than 32
  // Of the format of its weights or pages, or -1. A pipeline for one format has no code for others.
  int format_offset;
};

std::span<const Shader> shaders();

// The shader "cb_probe" takes one group of 32 threads and no argument that matters. It reads the
// floats kProbeInputs from buffer(1), and writes a uint32 of these bits to buffer(2).
enum Finding : std::uint32_t {
  kFusesFma = 1,
  kFlushesDenormals = 2,
  kKnownFragments = 4,  // lanes hold a cooperative matrix as tensor cores do; from kMatrices alone
  kLanesMeet = 8,       // a subgroup is neighbouring threads, and as many as the driver says
  kRoundsQuotients = 16,  // as IEEE does, in a sample
};
inline constexpr float kProbeInputs[] = {1 + 0x1p-12f, -1, 0x1p-100f, 0x1p-30f};

}  // namespace colibri::gpu::vulkan
