// A launch's record may travel in the command buffer, as push constants. A kernel then starts
// without first waiting for memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace colibri::gpu::vulkan {

// The module with its one uniform buffer turned into push constants.
std::vector<std::uint32_t> with_pushed_record(std::span<const std::uint32_t> module);

}  // namespace colibri::gpu::vulkan
