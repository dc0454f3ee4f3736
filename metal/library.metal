// Every kernel. The build flattens the quoted includes into one text, since a library that is
// compiled at run time cannot read our files.
#include <metal_stdlib>
using namespace metal;

// clang-format off
#include "../csrc/core/elementary.h"
#include "arguments.h"
#include "lanes.metal"
#include "pages.metal"
#include "formats.metal"
#include "rowwise.metal"
#include "attn_res.metal"
#include "half_inputs.metal"
#include "products.metal"
#include "canonical_product.metal"
#include "half_product.metal"
#include "matrix_units.metal"
#include "weight_panels.metal"
#include "matrix_product.metal"
#include "kda.metal"
#include "kda_stages.metal"
#include "kv_cache.metal"
#include "attention.metal"
#include "matrix_attention.metal"
#include "indexer.metal"
#include "moe.metal"
// clang-format on
