// Writing and clearing an attention cache. A thread for each element.

constant uint cb_nan_bits = 0x7FC00000u;

kernel void cb_kv_write(
    constant CbKvWriteArguments& args [[buffer(0)]], device const float* first [[buffer(1)]],
    device const float* second [[buffer(2)]], device const uint* starts [[buffer(3)]],
    device const ulong* table [[buffer(4)]], device uint* overflow [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  uint entry = args.first_dim + args.second_dim;
  CbCell at = cb_cell(group, id, args.kv_heads * entry);
  uint position = cb_position(args.spans, starts, at.row);
  uint head = at.col / entry;
  uint i = at.col % entry;
  if (head >= args.kv_heads || position >= args.pages.capacity) {
    return;
  }
  device const float* source =
      i < args.first_dim ? first + ulong(at.row) * args.first_stride + head * args.first_dim + i
                         : second + ulong(at.row) * args.second_stride + head * args.second_dim +
                               (i - args.first_dim);
  float value = *source;
  ulong address = cb_entry_address(args.pages, table, at.row / args.spans.rows, head, position);
  if (args.pages.halves == 0u) {
    cb_at<float>(address)[i] = value;
    return;
  }
  cb_at<half>(address)[i] = half(value);
  if (cb_overflows_half(value)) {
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
