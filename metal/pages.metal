// Where a row is in its sequence, and where a position is in that sequence's pages.

constant uint cb_attention_block = 128;  // positions of a page

inline uint cb_position(constant CbSpans& spans, device const uint* starts, uint row) {
  return starts[row / spans.rows * spans.stride] + spans.first_row + row % spans.rows;
}

// The row's own position, and all before it.
inline uint cb_context(constant CbPages& pages, constant CbSpans& spans, device const uint* starts,
                       uint row) {
  return min(cb_position(spans, starts, row) + 1, pages.capacity);
}

inline ulong cb_entry_address(constant CbPages& pages, device const ulong* table, uint span,
                              uint head, uint position) {
  ulong page = table[span * pages.table_stride + position / cb_attention_block];
  return page + pages.offset + head * pages.head_bytes +
         ulong(position % cb_attention_block) * pages.entry_bytes;
}

template <typename T>
inline device T* cb_at(ulong address) {
  return reinterpret_cast<device T*>(address);
}

inline float4 cb_load4(device const half* values) {
  uint2 bits = *reinterpret_cast<device const uint2*>(values);
  float2 low = float2(as_type<half2>(bits.x));
  float2 high = float2(as_type<half2>(bits.y));
  return float4(low.x, low.y, high.x, high.y);
}
