// Where a position is in a sequence's pages, and what its entry holds.

constant uint cb_attention_block = 128;  // positions of a page

// The numbers of colibri::PageType.
constant uint cb_float_pages = 0;
constant uint cb_half_pages = 1;
constant uint cb_byte_pages = 2;

// Of one head in the page that holds `position`.
inline ulong cb_head_address(constant CbPages& pages, device const ulong* table, uint span,
                             uint head, uint position) {
  ulong page = table[span * pages.table_stride + position / cb_attention_block];
  return page + pages.offset + head * pages.head_bytes;
}

struct CbEntry {
  ulong numbers;
  ulong scales;  // in byte pages: a half for each 32 numbers
};

inline CbEntry cb_entry(constant CbPages& pages, ulong head_address, uint position) {
  uint place = position % cb_attention_block;
  CbEntry entry;
  entry.numbers = head_address + place * pages.entry_bytes;
  entry.scales = head_address + (cb_attention_block * pages.entry_bytes +
                                 2 * place * cb_ceil_div(pages.entry_bytes, 32));
  return entry;
}

inline ulong cb_entry_address(constant CbPages& pages, device const ulong* table, uint span,
                              uint head, uint position) {
  return cb_entry(pages, cb_head_address(pages, table, span, head, position), position).numbers;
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

// Eight numbers of an entry as they are stored. Their values are a step apart, so that a kernel
// can fetch them early.
template <uint kType>
inline uint4 cb_fetch_entry_run(CbEntry entry, uint run, bool once) {
  device const uchar* numbers = cb_at<uchar>(entry.numbers);
  if (kType == cb_half_pages) {
    return cb_fetch<uint4>(once, numbers, run);
  }
  uint2 codes = cb_fetch<uint2>(once, numbers, run);
  return uint4(codes.x, codes.y, uint(cb_at<ushort>(entry.scales)[run / 4]), 0u);
}

// Four codes as two words of halves.
inline uint2 cb_scaled_bytes(uint codes, half2 scales) {
  uint even = as_type<uint>(cb_offset_bytes(codes ^ 0x80808080u) * scales);
  uint odd = as_type<uint>(cb_offset_bytes((codes ^ 0x80808080u) >> 8) * scales);
  return uint2(cb_low_halves(even, odd), cb_high_halves(even, odd));
}

// As halves, in their own order.
template <uint kType>
inline uint4 cb_entry_halves(uint4 fetched) {
  if (kType == cb_half_pages) {
    return fetched;
  }
  half2 scales = as_type<half2>(fetched.z | fetched.z << 16);
  uint2 low = cb_scaled_bytes(fetched.x, scales);
  uint2 high = cb_scaled_bytes(fetched.y, scales);
  return uint4(low.x, low.y, high.x, high.y);
}

// Numbers 4 * quad and the next three of an entry.
template <uint kType>
inline float4 cb_entry_floats(threadgroup const CbEntry& shared, uint quad) {
  CbEntry entry;
  entry.numbers = shared.numbers;
  entry.scales = shared.scales;
  if (kType == cb_float_pages) {
    return cb_load4(cb_at<float>(entry.numbers) + 4 * quad);
  }
  uint4 halves = cb_entry_halves<kType>(cb_fetch_entry_run<kType>(entry, quad / 2, false));
  float2 low = float2(as_type<half2>(quad % 2 == 0 ? halves.x : halves.z));
  float2 high = float2(as_type<half2>(quad % 2 == 0 ? halves.y : halves.w));
  return float4(low.x, low.y, high.x, high.y);
}
