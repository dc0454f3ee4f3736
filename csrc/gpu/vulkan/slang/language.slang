// The part of Metal's language and library that Slang spells otherwise.

typealias uchar = uint8_t;
typealias ushort = uint16_t;
typealias ulong = uint64_t;

#define INFINITY asfloat(0x7F800000u)

// What a launch gives, as csrc/gpu/vulkan/shaders.h describes it.
[vk::constant_id(0)] const uint kThreads = 32;
[vk::constant_id(1)] const uint kSubgroupSize = 32;
[vk::constant_id(2)] const uint kFindings = 0;
[vk::constant_id(3)] const uint kOwnFormat = 0;
[vk::constant_id(4)] const uint kGridWidth = 65535;

static const uint kFusesFma = 1;
static const uint kFlushesDenormals = 2;
static const uint kKnownFragments = 4;
static const uint kLanesMeet = 8;
static const uint kRoundsQuotients = 16;

static uint hidden_zero;  // of metal/instructions.metal

struct Record<Arguments, let kBindings : int> {
  ulong addresses[kBindings];
  Arguments arguments;
};

To as_type<To, From>(From from) {
  return spirv_asm { result : $$To = OpBitcast $from };
}

To* device_cast<To, From>(From* address) {
  return (To*)address;
}

To* device_cast<To>(ulong address) {
  return (To*)address;
}

// In 64 bits, which Vulkan does not promise of a pointer's own sum, so that it can step back too.
// As a function, its parameter would lack a decoration that older validators ask for.
[ForceInline]
void operator+=<T>(inout T* address, ulong count) {
  address = (T*)((ulong)address + count * sizeof(T));
}

uint popcount(uint bits) {
  return countbits(bits);
}

// Slang's own may give either operand when one is a NaN.
float msl_min(float a, float b) {
  return spirv_asm { result : $$float = OpExtInst glsl450 NMin $a $b };
}

float msl_max(float a, float b) {
  return spirv_asm { result : $$float = OpExtInst glsl450 NMax $a $b };
}

uint msl_min(uint a, uint b) {
  return min(a, b);
}

uint msl_max(uint a, uint b) {
  return max(a, b);
}
