// Writing and clearing an attention cache. A thread for each element.

constant uint cb_nan_bits = 0x7FC00000u;

// A simdgroup has a group of 32 numbers, to which it gives one scale. Returns whether the largest
// code would be too large for a half.
inline bool cb_cache_bytes(float value, CbEntry entry, uint i, bool inside) {
  float largest = as_type<float>(cb_largest_of_lanes(cb_magnitude(value), ushort(cb_lanes)));
  // Without the shuffle, NVIDIA's Vulkan driver would use the quotient before its rounding.
  uint bits = simd_shuffle(uint(as_type<ushort>(half(largest / 127.0f))), ushort(0));
  half stored = as_type<half>(ushort(bits));
  float scale = float(stored);
  float steps = scale > 0.0f && scale < INFINITY ? min(max(value / scale, -127.0f), 127.0f) : 0.0f;
  if (inside) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    cb_at<uchar>(entry.numbers)[i] = uchar(as_type<uint>(steps + 12582912.0f));
  }
  if (i % cb_lanes == 0) {
    cb_at<half>(entry.scales)[i / cb_lanes] = stored;
  }
  return cb_overflows_half(largest) || cb_overflows_half(127.0f * scale);
}

// Each head has whole simdgroups.
kernel void cb_kv_write(
    constant CbKvWriteArguments& args [[buffer(0)]], device const float* first [[buffer(1)]],
    device const float* second [[buffer(2)]], device const uint* starts [[buffer(3)]],
    device const ulong* table [[buffer(4)]], device uint* overflow [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  uint width = args.first_dim + args.second_dim;
  uint head_threads = cb_ceil_div(width, cb_lanes) * cb_lanes;
  CbCell at = cb_cell(group, id, args.kv_heads * head_threads);
  uint position = cb_position(args.spans, starts, at.row);
  uint head = at.col / head_threads;
  uint i = at.col % head_threads;
  if (head >= args.kv_heads || position >= args.pages.capacity) {
    return;
  }
  first += ulong(at.row) * args.first_stride + head * args.first_dim;
  second += ulong(at.row) * args.second_stride + head * args.second_dim;
  float value = i < args.first_dim ? first[i] : i < width ? second[i - args.first_dim] : 0.0f;
  uint span = at.row / args.spans.rows;
  CbEntry entry =
      cb_entry(args.pages, cb_head_address(args.pages, table, span, head, position), position);
  bool overflows = false;
  if (args.pages.type == cb_byte_pages) {
    overflows = cb_cache_bytes(value, entry, i, i < width);
  } else if (i < width && args.pages.type == cb_half_pages) {
    cb_at<half>(entry.numbers)[i] = half(value);
    overflows = cb_overflows_half(value);
  } else if (i < width) {
    cb_at<float>(entry.numbers)[i] = value;
  }
  if (overflows) {
    overflow[0] = cb_nan_bits;
  }
}

kernel void cb_kv_clear(constant CbKvClearArguments& args [[buffer(0)]],
                        device float* cache [[buffer(1)]],
                        uint group [[threadgroup_position_in_grid]],
                        uint id [[thread_index_in_threadgroup]]) {
  uint elements = (args.end - args.begin) * args.entry;
  CbCell at = cb_cell(group, id, elements);
  if (at.col < elements) {
    cache[(ulong(at.row) * args.capacity + args.begin) * args.entry + at.col] = 0.0f;
  }
}
