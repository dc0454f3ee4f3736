// What lies between a projection and attention, in one launch: a norm over all heads, RoPE, and for
// keys the write to the cache. All but RoPE are optional, and each has the bits of its own kernel.

inline void cb_store4(float4 values, device float* place) {
  *reinterpret_cast<device float4*>(place) = values;
}

// Returns whether a number was too large for the page.
inline bool cb_cache4(constant CbPages& pages, float4 values, ulong entry, uint first) {
  if (pages.type == cb_float_pages) {
    cb_store4(values, cb_at<float>(entry) + first);
    return false;
  }
  cb_at<uint2>(entry)[first / 4] =
      uint2(cb_pack_halves(values.x, values.y), cb_pack_halves(values.z, values.w));
  return cb_overflows_half(values.x) || cb_overflows_half(values.y) ||
         cb_overflows_half(values.z) || cb_overflows_half(values.w);
}

// A thread turns four pairs. Each group of 256 sums the whole row for itself, so the results lie
// apart from x.
kernel void cb_turn_heads(
    constant CbTurnArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const float* norm_weight [[buffer(2)]], device float* normed [[buffer(3)]],
    device const ulong* frequencies [[buffer(4)]], device const uint* starts [[buffer(5)]],
    device float* out [[buffer(6)]], device const float* values [[buffer(7)]],
    device const ulong* table [[buffer(8)]], device uint* overflow [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup float partials[cb_row_threads];
  CbCell at = cb_cell(group, id, args.cols / 8);
  uint pairs = args.head_dim / 2;
  uint quad = min(at.col, args.cols / 8 - 1);
  uint head = 4 * quad / pairs;
  uint pair = 4 * quad % pairs;
  uint col = head * args.head_dim + pair;
  x += ulong(at.row) * args.x_stride;
  values += ulong(at.row) * args.values_stride + col;

  uint position = cb_position(args.spans, starts, at.row);
  bool caches = args.caches != 0u && position < args.pages.capacity;
  CbTurn turns[4];
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    turns[i] = cb_turn(position, frequencies[pair + i]);
  }
  ulong entry = 0;
  if (caches) {
    entry = cb_entry_address(args.pages, table, at.row / args.spans.rows, head, position);
  }
  if (args.norms != 0u) {
    cb_prefetch_row(norm_weight, args.cols, id);
  }
  cb_await_inputs();

  // Every load comes before the first store, which none could pass.
  float4 a = cb_load4(x + col);
  float4 b = cb_load4(x + col + pairs);
  float4 low_value = args.caches != 0u ? cb_load4(values) : a;
  float4 high_value = args.caches != 0u ? cb_load4(values + pairs) : b;
  if (args.norms != 0u) {
    float4 a_weights = cb_load4(norm_weight + col);
    float4 b_weights = cb_load4(norm_weight + col + pairs);
    float squares = cb_join_threads(cb_own_squares(x, args.cols, id), partials, id);
    float inverse = cb_inverse_rms(squares, args.cols, args.epsilon);
    a = a * inverse * a_weights;
    b = b * inverse * b_weights;
  }
  if (at.col != quad) {
    return;
  }
  if (args.norms != 0u) {
    normed += ulong(at.row) * args.normed_stride + col;
    cb_store4(a, normed);
    cb_store4(b, normed + pairs);
  }

  float4 cosine = float4(turns[0].cosine, turns[1].cosine, turns[2].cosine, turns[3].cosine);
  float4 sine = float4(turns[0].sine, turns[1].sine, turns[2].sine, turns[3].sine);
  float4 low = fma(a, cosine, b * sine * -1.0f);
  float4 high = fma(b, cosine, a * sine);
  out += ulong(at.row) * args.out_stride + col;
  cb_store4(low, out);
  cb_store4(high, out + pairs);
  if (!caches) {
    return;
  }
  float4 quarters[4] = {low, high, low_value, high_value};
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    if (cb_cache4(args.pages, quarters[i], entry, i * pairs + pair)) {
      overflow[0] = cb_nan_bits;
    }
  }
}
