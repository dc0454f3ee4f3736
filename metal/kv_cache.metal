// Writing and clearing an attention cache. A thread for each element.

kernel void cb_kv_write(constant CbKvWriteArguments& args [[buffer(0)]],
                        device const float* first [[buffer(1)]],
                        device const float* second [[buffer(2)]],
                        device const uint* start [[buffer(3)]], device float* cache [[buffer(4)]],
                        uint group [[threadgroup_position_in_grid]],
                        uint id [[thread_index_in_threadgroup]]) {
  uint entry = args.first_dim + args.second_dim;
  CbCell at = cb_cell(group, id, args.kv_heads * entry);
  uint position = start[0] + args.first_row + at.row;
  uint head = at.col / entry;
  uint i = at.col % entry;
  if (head >= args.kv_heads || position >= args.capacity) {
    return;
  }
  device float& target = cache[(ulong(head) * args.capacity + position) * entry + i];
  if (i < args.first_dim) {
    target = first[ulong(at.row) * args.first_stride + head * args.first_dim + i];
  } else {
    target =
        second[ulong(at.row) * args.second_stride + head * args.second_dim + i - args.first_dim];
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
