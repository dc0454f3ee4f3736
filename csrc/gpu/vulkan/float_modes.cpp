#include "gpu/vulkan/float_modes.h"

namespace colibri::gpu::vulkan {
namespace {

// From the specification of SPIR-V.
constexpr std::size_t kHeaderWords = 5;
constexpr std::uint32_t kOpEntryPoint = 15;
constexpr std::uint32_t kOpExecutionMode = 16;
constexpr std::uint32_t kOpCapability = 17;
constexpr FloatMode kKeepDenormals{"DenormPreserve", 4459, 4464};
constexpr FloatMode kFlushDenormals{"DenormFlushToZero", 4460, 4465};
constexpr FloatMode kKeepSpecials{"SignedZeroInfNanPreserve", 4461, 4466};
constexpr FloatMode kRoundToEven{"RoundingModeRTE", 4462, 4467};

struct Widths {
  VkBool32 of16;
  VkBool32 of32;
  VkBool32 of64;
};

// Widths that the device does not control apart get a mode together, or not at all.
void add_mode(std::vector<FloatMode>& modes, FloatMode mode, Widths wanted,
              VkShaderFloatControlsIndependence independence) {
  if (independence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) {
    wanted.of16 = wanted.of64 = wanted.of16 && wanted.of64;
  }
  if (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE) {
    wanted.of16 = wanted.of32 = wanted.of64 = wanted.of16 && wanted.of32;
  }
  for (const auto& [bits, is_wanted] :
       {std::pair{16, wanted.of16}, {32, wanted.of32}, {64, wanted.of64}}) {
    if (is_wanted) {
      mode.bits = bits;
      modes.push_back(mode);
    }
  }
}

}  // namespace

std::vector<FloatMode> offered_float_modes(const VkPhysicalDeviceVulkan12Properties& offer) {
  std::vector<FloatMode> modes;
  add_mode(modes, kFlushDenormals, {false, offer.shaderDenormFlushToZeroFloat32, false},
           offer.denormBehaviorIndependence);
  add_mode(modes, kKeepDenormals,
           {offer.shaderDenormPreserveFloat16, false, offer.shaderDenormPreserveFloat64},
           offer.denormBehaviorIndependence);
  add_mode(modes, kRoundToEven,
           {offer.shaderRoundingModeRTEFloat16, offer.shaderRoundingModeRTEFloat32,
            offer.shaderRoundingModeRTEFloat64},
           offer.roundingModeIndependence);
  add_mode(
      modes, kKeepSpecials,
      {offer.shaderSignedZeroInfNanPreserveFloat16, offer.shaderSignedZeroInfNanPreserveFloat32,
       offer.shaderSignedZeroInfNanPreserveFloat64},
      VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL);
  return modes;
}

// An instruction's first word has its length above its opcode. Capabilities open a module, and
// execution modes follow its entry point.
std::vector<std::uint32_t> with_float_modes(std::span<const std::uint32_t> module,
                                            std::span<const FloatMode> modes) {
  std::size_t entry = kHeaderWords;
  while ((module[entry] & 0xffff) != kOpEntryPoint) {
    entry += module[entry] >> 16;
  }
  const std::uint32_t function = module[entry + 2];
  const auto after_entry = module.begin() + entry + (module[entry] >> 16);
  std::vector<std::uint32_t> words(module.begin(), module.begin() + kHeaderWords);
  for (const FloatMode& mode : modes) {
    words.insert(words.end(), {2 << 16 | kOpCapability, mode.capability});
  }
  words.insert(words.end(), module.begin() + kHeaderWords, after_entry);
  for (const FloatMode& mode : modes) {
    words.insert(words.end(), {4 << 16 | kOpExecutionMode, function, mode.mode, mode.bits});
  }
  words.insert(words.end(), after_entry, module.end());
  return words;
}

}  // namespace colibri::gpu::vulkan
