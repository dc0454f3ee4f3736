// Every kernel. The build flattens the quoted includes into one text, since a library that is
// compiled at run time cannot read our files.
#include <metal_stdlib>
using namespace metal;

// clang-format off
#include "../csrc/core/elementary.h"
#include "arguments.h"
#include "instructions.metal"
#include "tile_sizes.metal"
#include "lanes.metal"
#include "register_tiles.metal"
#include "formats.metal"
#include "spans.metal"
#include "rowwise.metal"
#include "attn_res.metal"
#include "half_inputs.metal"
#include "sum_and_norm.metal"
#include "pages.metal"
#include "products.metal"
#include "canonical_product.metal"
#include "half_product.metal"
#include "matrix_units.metal"
#include "weight_panels.metal"
#include "narrow_product.metal"
#include "matrix_product.metal"
#include "kda.metal"
#include "kda_stages.metal"
#include "short_conv.metal"
#include "kv_cache.metal"
#include "turn_heads.metal"
#include "attention.metal"
#include "fast_attention.metal"
#include "strip_attention.metal"
#include "matrix_attention.metal"
#include "indexer.metal"
#include "moe.metal"
#include "draw.metal"
// clang-format on
