// How threads find their work, and the canonical joins of their partial sums. simd_sum promises no
// order, so the butterfly is spelled out.

inline float cb_join_lanes(float partial) {
#pragma unroll
  for (ushort distance = 16; distance > 0; distance /= 2) {
    partial += simd_shuffle_xor(partial, distance);
  }
  return partial;
}

// Joins one partial sum from each of a group's 256 threads. All get the result.
inline float cb_join_threads(float partial, threadgroup float* partials, uint id) {
  partials[id] = partial;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  threadgroup const float* own = partials + id % cb_lanes;
  float even = (own[0] + own[128]) + (own[64] + own[192]);
  float odd = (own[32] + own[160]) + (own[96] + own[224]);
  return cb_join_lanes(even + odd);
}

// A thread's next elements of a row that 256 threads share, and zeros beyond its end. They are
// loaded together, since a loop that used each at once would wait for each in turn.
constant uint cb_strand_length = 16;
constant uint cb_strand_span = cb_strand_length * cb_row_threads;

inline void cb_load_strand(device const float* row, uint first, uint cols, thread float* values) {
#pragma unroll
  for (uint i = 0; i < cb_strand_length; ++i) {
    uint col = first + i * cb_row_threads;
    values[i] = col < cols ? row[col] : 0.0f;
  }
}

// By 256 threads, a line of 128 bytes each.
inline void cb_prefetch_row(device const float* row, uint cols, uint id) {
  for (uint col = 32 * id; col < cols; col += 32 * cb_row_threads) {
    cb_prefetch(row + col);
  }
}

// `value`, once all the loads that went into `loaded` have arrived. To save registers, NVIDIA's
// Vulkan driver would put each load off until its use, and then wait for one after another.
inline uint cb_after_loads(uint loaded, uint value) {
  return value | (loaded & cb_hidden_zero());
}

// A word for `loaded` that needs all 16 bytes, which may have come in two loads.
inline uint cb_mark_of_loads(uint4 words) {
  return words.x ^ words.z;
}

inline uint cb_ceil_div(uint value, uint step) {
  return (value + step - 1) / step;
}

// Where a thread stands in a grid that covers [rows, cols] with up to 256 columns to a group.
struct CbCell {
  uint row;
  uint col;
};

inline CbCell cb_cell(uint group, uint id, uint cols) {
  uint groups_per_row = cb_ceil_div(cols, cb_row_threads);
  CbCell cell;
  cell.row = group / groups_per_row;
  cell.col = group % groups_per_row * cb_row_threads + id;
  return cell;
}

inline ulong cb_index(CbCell cell, uint stride) {
  return ulong(cell.row) * stride + cell.col;
}

inline float4 cb_shuffle_xor4(float4 value, ushort distance) {
  return float4(simd_shuffle_xor(value.x, distance), simd_shuffle_xor(value.y, distance),
                simd_shuffle_xor(value.z, distance), simd_shuffle_xor(value.w, distance));
}

inline float4 cb_load4(device const float* values) {
  return *reinterpret_cast<device const float4*>(values);
}
