// Plain here, and special instructions in csrc/gpu/cuda/instructions.h.

// The bits of `first` where the mask has ones, and those of `second` elsewhere.
inline uint cb_select_bits(uint mask, uint first, uint second) {
  return (first & mask) | (second & ~mask);
}

// From a table of 16 bytes: the entries for the low nibbles of a word's bytes, and for the high.
inline uint2 cb_look_up_nibbles(constant uint* table, uint word) {
  uint2 entries = uint2(0u);
#pragma unroll
  for (uint shift = 0; shift < 32; shift += 8) {
    entries.x |= table[(word >> shift) & 15u] << shift;
    entries.y |= table[(word >> (shift + 4)) & 15u] << shift;
  }
  return entries;
}

// For bytes that a token reads once. In a cache they would only push out what it needs again: the
// small weights, the activations and the kernels' own code.
template <typename T>
inline T cb_load_once(device const T* place) {
  return *place;
}

// A hint that the line around this place, which must be in a buffer, will soon be read.
template <typename T>
inline void cb_prefetch(device const T*) {}

// Zero, but for Vulkan in a form that a driver cannot see through.
inline uint cb_hidden_zero() {
  return 0u;
}

// A kernel may call this in its own body, once and before it returns. Where launches overlap, what
// comes before the call runs beside the launch ahead. So it may read only what no kernel writes,
// such as weights, positions and tables of pages. Without a call, a kernel waits at its start.
inline void cb_await_inputs() {}
