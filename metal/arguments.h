// What the host passes to each kernel by value. This text is both C++ and Metal Shading Language.
// Fields are uint, float or ulong, with the ulongs first and no padding left to the compiler.
// Strides count 4-byte elements.

// The shapes that the kernels and their launches must agree on.
constant uint cb_lanes = 32;
constant uint cb_row_threads = 256;
constant uint cb_product_simdgroups = 4;  // in a threadgroup
constant uint cb_tile_rows = 4;           // a tile has as many results as a simdgroup has lanes
constant uint cb_tile_inputs = 8;
constant uint cb_half_rows = 4;  // of a simdgroup, which share the loads of their input
constant uint cb_narrow_inputs =
    8;  // of a simdgroup whose weights stay in registers, or twice that
constant uint cb_narrow_rows = 32;
constant uint cb_narrow_simdgroups = 8;
constant uint cb_norm_runs = 4;  // of eight columns, that a thread holds in the fused norm
constant uint cb_mix_runs = 2;   // and for which it adds up the experts' outputs
constant uint cb_strip_queries = 8;
constant uint cb_strip_positions = 16;
constant uint cb_most_strip_dim = 128;
constant uint cb_record_tail = 4;  // after its values: the highest score, the total, and padding
constant uint cb_attention_heads = 4;  // of a threadgroup
constant uint cb_block_side = 128;  // inputs and weight rows of a threadgroup on the matrix units
constant uint cb_small_block_side =
    64;                               // the same, in the shape that Apple's GPUs are known to like
constant uint cb_step_cols = 128;     // columns that it takes in one step
constant uint cb_block_queries = 32;  // of a threadgroup that attends on the matrix units
constant uint cb_most_value_dim = 512;  // for which it has room
constant uint cb_index_max_dim = 256;
constant uint cb_kda_max_dim = 128;
constant uint cb_kda_columns = 16;  // of a simdgroup

// How an input is rounded to halves for a product with few inputs.
constant uint cb_no_halves = 0;
constant uint cb_halves_by_group = 1;  // a scale for each 32 columns, for cb_half_product
constant uint cb_halves_by_step = 2;   // one for each 128, for cb_narrow_product

// Where the tables of colibri::Codebooks start, in words. That of IQ3_XXS and format 6 is first.
constant uint cb_iq3_s_rows = 256;
constant uint cb_iq2_xxs_rows = 768;
constant uint cb_iq2_xs_rows = 1280;
constant uint cb_iq2_s_rows = 2304;
constant uint cb_iq1_rows = 4352;

struct CbRowsArguments {
  uint rows;
  uint cols;
  uint x_stride;
  uint y_stride;
  uint out_stride;
  float factor;  // or epsilon
};

struct CbActivation {
  uint kind;  // Activation::Kind
  float gate_cap;
  float up_cap;
};

struct CbGateArguments {
  CbRowsArguments rows;
  CbActivation activation;
  uint gate_step;  // from one column to the next: 1, or 0 if it has only one
};

struct CbSpans {
  uint rows;  // of each span
  uint first_row;
  uint stride;  // of the starts
};

struct CbPages {
  ulong offset;  // bytes
  ulong head_bytes;
  uint entry_bytes;
  uint capacity;      // positions that a row of the table has room for
  uint table_stride;  // addresses
  uint type;
};

struct CbPositionScaleArguments {
  CbRowsArguments rows;  // its factor is the slope
  CbSpans spans;
  float least;
};

struct CbRopeArguments {
  CbRowsArguments rows;
  CbSpans spans;
  uint head_dim;
  uint rows_per_position;
  uint interleaved;
};

struct CbAttnResArguments {
  CbRowsArguments rows;  // x is the blocks, y the running sum
  uint blocks;
};

// A MatrixLayout. Its offsets and strides count bytes.
struct CbMatrix {
  ulong codes;
  ulong scales;
  ulong bias_distance;
  uint format;
  uint rows;  // of one head
  uint cols;
  uint group;
  uint code_stride;
  uint scale_stride;
};

struct CbEmbedArguments {
  CbMatrix table;
  CbRowsArguments rows;
  uint in_blocks;
  uint unused;
};

// Input i is row i / inputs_per_row of x, and its result is row i of out.
struct CbProductArguments {
  CbMatrix matrix;
  // If `gated`, the result is the activation of the matrix's product and this one's.
  ulong up_codes;
  ulong up_scales;
  uint gated;
  CbActivation activation;
  uint inputs;
  uint inputs_per_row;
  uint tile_inputs;
  uint tiles;
  uint reads_by_place;
  uint writes_by_place;
  uint splits;   // simdgroups that share the columns of a row, with few inputs
  uint heads;    // input i meets the stacked matrix number i % heads
  uint routed;   // or, if this is set, the matrix of expert ids[i]
  uint regular;  // the format has runs, the columns come in eights, and x suits vector loads
  uint x_stride;
  uint out_stride;
  uint bias_stride;  // from one expert's biases to the next's, or 0 without any
  uint row_bytes;    // of codes
};

struct CbHalveArguments {
  CbRowsArguments rows;
  CbActivation activation;
  uint form;
  uint by_place;  // the rows are the places of gathered tiles, of which some are empty
};

// x is the experts' outputs, or else what is added to the residual, or else what is normed.
struct CbSumArguments {
  uint cols;
  uint top_k;  // or 0
  uint adds;
  uint form;
  uint x_stride;
  uint mixed_stride;
  uint residual_stride;
  uint added_stride;
  uint out_stride;
  float factor;
  float epsilon;
};

struct CbTurnArguments {
  CbPages pages;
  CbSpans spans;
  uint cols;
  uint head_dim;
  uint norms;
  uint caches;
  uint x_stride;
  uint normed_stride;
  uint out_stride;
  uint values_stride;
  float epsilon;
};

struct CbKdaArguments {
  ulong window_offset;  // bytes from a slot, in the fused step
  ulong state_offset;
  uint slot_stride;  // addresses
  uint advance;
  uint rows;  // of each span
  uint heads;
  uint dim;
  uint taps;
  uint threads;
  uint q_stride;  // of qkv in the fused step
  uint k_stride;
  uint v_stride;
  uint decay_stride;
  uint beta_stride;
  uint gate_stride;
  uint out_stride;
  uint form;  // of the output's halves
  uint key_heads;
  uint head_decays;
  uint silu_gate;
  uint cyclic_keys;
  uint unused;
  float log_floor;
  float epsilon;
};

struct CbConvArguments {
  CbRowsArguments rows;
  uint taps;
};

struct CbShortConvArguments {
  ulong window_offset;   // bytes from a slot
  CbRowsArguments rows;  // of each span
  uint taps;
  uint slot_stride;  // addresses
  uint advance;
  uint unused;
};

struct CbKvWriteArguments {
  CbPages pages;
  CbSpans spans;
  uint kv_heads;
  uint first_dim;
  uint second_dim;
  uint first_stride;
  uint second_stride;
};

struct CbKvClearArguments {
  uint capacity;
  uint entry;
  uint begin;
  uint end;
};

// The context is cut into up to `splits` parts, each a multiple of `least_part` positions.
struct CbAttentionArguments {
  CbPages pages;
  CbSpans spans;
  uint span_count;
  uint row_queries;  // of a row on one head of the cache, perhaps padded
  uint span_tiles;   // that those of a span fill
  uint heads;
  uint kv_heads;
  uint key_dim;
  uint value_dim;
  uint value_offset;
  uint selected;  // positions in a row's selection, or 0 if it attends to all
  uint q_stride;
  uint out_stride;
  uint splits;
  uint least_part;
  uint form;  // of the output's halves
  uint window;
  uint has_sinks;
  uint bias_extent;
  uint bias_stride;
  float scale;
};

struct CbIndexArguments {
  CbPages pages;
  CbSpans spans;
  uint heads;
  uint dim;
  uint top_k;
  uint skipped_rows;  // that earlier launches took
  uint q_stride;
  uint weights_stride;
  uint unused;
};

struct CbRouteArguments {
  uint experts;
  uint top_k;
  uint logits_stride;
  uint sigmoid;
  uint has_bias;
  uint normalize;
  uint shared;
  uint has_scales;
  float scale;
};

struct CbDrawArguments {
  uint tokens;
  uint blocks;
  uint logits_stride;
};

// What one block of a row's tokens amounts to. Each array has a place for each try.
struct CbDrawBlock {
  uint is_finite;
  uint best;
  float highest;
  float total;  // of the weights, were its own highest logit the row's
  uint picks[4];
  float count_before[4];
  float weight_before[4];
};

struct CbGatherArguments {
  uint slots;
  uint tile_inputs;
  uint tiles;
};

struct CbMoeEndArguments {
  CbRowsArguments rows;
  uint top_k;
};
