// What the product kernels share: finding the matrix that an input meets, and a simdgroup's rows.
//
// Each kernel has a twin, named `_of_blocks`, for the formats of GGUF and MLX. A kernel takes the
// registers of its most demanding format, so this keeps theirs from slowing the others.

// An entry of an expert table. The host writes a buffer's GPU address there, or 0.
struct CbExpert {
  device const uchar* bytes;
};

// The bindings of a product on the matrix units.
struct CbProductBuffers {
  device const uint4* halves;
  device const uchar* weights;
  device const uint* ids;
  device const uint* codebook;
  device float* out;
  device const CbExpert* table;
  device const uint* gathered;
  device const float* scales;
  device const float* biases;
};

// The bias of a row of the input's expert, or on side 1 of the same row of its `up`. Without biases
// it is -0, which alone leaves every sum as it is.
inline float cb_bias(constant CbProductArguments& args, device const float* biases,
                     device const uint* ids, uint input, uint row, uint side) {
  if (args.bias_stride == 0u) {
    return -0.0f;
  }
  return biases[ulong(ids[input]) * args.bias_stride + side * args.matrix.rows +
                min(row, args.matrix.rows - 1)];
}

// False if the input's expert is not in memory. For routed inputs `weights` is the table again,
// which lets an entry be read as a number too.
inline bool cb_find_matrix(constant CbProductArguments& args, device const uchar* weights,
                           device const CbExpert* table, device const uint* ids, uint input,
                           thread CbRow& first) {
  ulong address = 0;  // a buffer's start is aligned
  uint head = 0;
  if (args.routed != 0u) {
    address = cb_load<ulong>(weights, ids[input]);
    if (address == 0) {
      return false;
    }
    weights = table[ids[input]].bytes;
  } else {
    head = input % args.heads;
  }
  first.codes = weights + args.matrix.codes;
  first.scales = weights + args.matrix.scales;
  first.aligned = (address + args.matrix.codes) % 16 == 0;
  first.once = false;
  first = cb_row_after(first, args.matrix, head * args.matrix.rows);
  return true;
}

// The fast kernels take rows in pairs. Side 1 is `distance` rows on, or the same row of `up`.
inline CbRow cb_paired_row(constant CbProductArguments& args, CbRow first, uint row, uint side,
                           uint distance) {
  if (args.gated == 0u) {
    row += side * distance;
  } else if (side == 1) {
    first.codes += args.up_codes - args.matrix.codes;
    first.scales += args.up_scales - args.matrix.scales;
  }
  return cb_row_after(first, args.matrix, min(row, args.matrix.rows - 1));
}

// codes: [4 rows, 2], of which 4-bit formats fill the first of each row.
template <uint kFormat>
inline void cb_fetch_codes(thread const CbRow* rows, bool aligned, uint group,
                           thread uint4* codes) {
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    CbRow row = rows[i];
    row.aligned = aligned;
    bool bytes = cb_has_byte_codes(kFormat);
    codes[2 * i] = cb_load_16_bytes(row, bytes ? 2 * group : group);
    codes[2 * i + 1] = bytes ? cb_load_16_bytes(row, 2 * group + 1) : uint4(0u);
  }
}

// The inputs of a tile all meet one matrix. Those of routed experts come from cb_moe_gather.
inline uint cb_tile_input(constant CbProductArguments& args, device const uint* gathered, uint tile,
                          uint place) {
  if (args.routed != 0u) {
    return gathered[tile * args.tile_inputs + place];
  }
  uint input = (tile / args.heads * args.tile_inputs + place) * args.heads + tile % args.heads;
  return input < args.inputs ? input : cb_no_input;
}

// The hidden rows of a lot of experts lie by their places in its tiles, and not by their inputs.
inline uint cb_row_of_x(constant CbProductArguments& args, uint tile, uint place, uint input) {
  return args.reads_by_place != 0u ? tile * args.tile_inputs + place : input / args.inputs_per_row;
}

inline uint cb_row_of_out(constant CbProductArguments& args, uint tile, uint place, uint input) {
  return args.writes_by_place != 0u ? tile * args.tile_inputs + place : input;
}

// A simdgroup takes `rows` weight rows, for one input or one tile of inputs.
struct CbShare {
  uint item;  // the input or the tile
  uint first_row;
};

inline CbShare cb_share(constant CbProductArguments& args, uint group, uint simd_id, uint rows) {
  uint groups_per_item = cb_ceil_div(args.matrix.rows, rows * cb_product_simdgroups);
  CbShare share;
  share.item = group / groups_per_item;
  share.first_row = (group % groups_per_item * cb_product_simdgroups + simd_id) * rows;
  return share;
}
