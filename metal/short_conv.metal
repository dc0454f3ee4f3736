// A thread for each element. Only a span's first rows read its window, so the thread of the very
// first computes them all, and can then advance the window without waiting for another.
kernel void cb_short_conv(constant CbShortConvArguments& args [[buffer(0)]],
                          device const float* x [[buffer(1)]],
                          device const float* taps [[buffer(2)]],
                          device const ulong* slots [[buffer(3)]], device float* out [[buffer(4)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  uint rows = args.rows.rows;
  uint first = at.row % rows;
  uint history = args.taps - 1;
  if (at.col >= args.rows.cols || (first > 0 && first < history)) {
    return;
  }
  device float* window = cb_at<float>(slots[at.row / rows * args.slot_stride] + args.window_offset);
  x += ulong(at.row - first) * args.rows.x_stride;
  out += ulong(at.row - first) * args.rows.out_stride + at.col;
  CbChannel channel = cb_channel(x, args.rows.x_stride, window, args.rows.cols, args.taps, at.col);
  for (uint row = first; row < max(first + 1, min(history, rows)); ++row) {
    out[ulong(row) * args.rows.out_stride] =
        cb_convolve(channel, taps + at.col, row) + cb_conv_input(channel, history + row);
  }
  if (first == 0 && args.advance != 0u) {
    cb_advance_window(channel, rows);
  }
}
