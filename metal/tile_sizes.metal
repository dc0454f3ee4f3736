// Sizes that change no bit, and that suit an Apple GPU: with them a kernel stays within 16 KB of
// threadgroup memory, which is what shader validation leaves. CUDA has csrc/gpu/cuda/tile_sizes.h.

constant uint cb_kda_batch = 6;    // rows that are prepared together, to share their barriers
constant uint cb_index_heads = 8;  // whose queries are in threadgroup memory at once
