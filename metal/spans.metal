// Where a row is in its sequence.

inline uint cb_position(constant CbSpans& spans, device const uint* starts, uint row) {
  return starts[row / spans.rows * spans.stride] + spans.first_row + row % spans.rows;
}

// The row's own position, and all before it.
inline uint cb_context(constant CbPages& pages, constant CbSpans& spans, device const uint* starts,
                       uint row) {
  return min(cb_position(spans, starts, row) + 1, pages.capacity);
}
