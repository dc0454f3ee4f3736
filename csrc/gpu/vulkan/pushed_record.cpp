#include "gpu/vulkan/pushed_record.h"

namespace colibri::gpu::vulkan {

std::vector<std::uint32_t> with_pushed_record(std::span<const std::uint32_t> module) {
  // From the specification of SPIR-V.
  constexpr std::size_t kFirstInstruction = 5;
  constexpr std::uint32_t kOpTypePointer = 32, kOpVariable = 59, kOpDecorate = 71;
  constexpr std::uint32_t kUniform = 2, kPushConstant = 9;
  constexpr std::uint32_t kBinding = 33, kDescriptorSet = 34;

  std::vector<std::uint32_t> words(module.begin(), module.begin() + kFirstInstruction);
  for (std::size_t at = kFirstInstruction; at < module.size(); at += module[at] >> 16) {
    const auto instruction = module.subspan(at, module[at] >> 16);
    const std::uint32_t opcode = instruction[0] & 0xffff;
    if (opcode == kOpDecorate && (instruction[2] == kBinding || instruction[2] == kDescriptorSet)) {
      continue;
    }
    const auto copy = words.insert(words.end(), instruction.begin(), instruction.end());
    if (opcode == kOpTypePointer || opcode == kOpVariable) {
      std::uint32_t& storage = copy[opcode == kOpVariable ? 3 : 2];
      storage = storage == kUniform ? kPushConstant : storage;
    }
  }
  return words;
}

}  // namespace colibri::gpu::vulkan
