// One method of Recording for each operation, taking the operation's fields in order.
#include "python/bindings.h"

namespace colibri::python {
namespace {

using RecordingClass = nb::class_<Recording>;
using MaybeTensor = std::optional<Tensor>;

template <typename Op, typename... Fields, typename... Names>
void bind(RecordingClass& recording, const char* name, Names... field_names) {
  const auto record = [](Recording& self, const Fields&... fields) {
    const Op op{fields...};
    op.check();
    self.operations.emplace_back(op);
  };
  recording.def(name, record, field_names...);
}

void bind_state(nb::module_& module) {
  nb::class_<Spans>(module, "Spans")
      .def(nb::init<Tensor, Index>(), "starts"_a, "first_row"_a)
      .def_ro("starts", &Spans::starts)
      .def_ro("first_row", &Spans::first_row);

  nb::enum_<PageType>(module, "PageType")
      .value("FLOAT32", PageType::kFloat32)
      .value("HALF", PageType::kHalf)
      .value("INT8", PageType::kInt8);

  nb::class_<Pages>(module, "Pages")
      .def(nb::init<Tensor, Storage, Index, Index, Index, PageType, Index>(), "table"_a,
           "storage"_a, "offset"_a, "heads"_a, "entry"_a, "type"_a,
           "head_positions"_a = kAttentionBlock)
      .def_ro("table", &Pages::table)
      .def_ro("storage", &Pages::storage)
      .def_ro("offset", &Pages::offset)
      .def_ro("heads", &Pages::heads)
      .def_ro("entry", &Pages::entry)
      .def_ro("type", &Pages::type)
      .def_prop_ro("position_bytes", &Pages::position_bytes)
      .def_ro("head_positions", &Pages::head_positions);

  nb::class_<Slots>(module, "Slots")
      .def(nb::init<Tensor, Storage>(), "table"_a, "storage"_a)
      .def_ro("table", &Slots::table)
      .def_ro("storage", &Slots::storage);
}

void bind_arguments(nb::module_& module) {
  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("SILU", Activation::Kind::kSilu)
      .value("SITU", Activation::Kind::kSitu)
      .value("SIGMOID", Activation::Kind::kSigmoid)
      .value("GELU", Activation::Kind::kGelu)
      .value("LIMITED", Activation::Kind::kLimited)
      .value("PRODUCT", Activation::Kind::kProduct);
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<Activation::Kind, float, float>(), "kind"_a, "gate_cap"_a = 0.0f,
           "up_cap"_a = 0.0f)
      .def_ro("kind", &Activation::kind)
      .def_ro("gate_cap", &Activation::gate_cap)
      .def_ro("up_cap", &Activation::up_cap);

  nb::enum_<Route::Scoring>(module, "Scoring")
      .value("SIGMOID", Route::Scoring::kSigmoid)
      .value("SOFTMAX", Route::Scoring::kSoftmax);

  nb::enum_<MoeBlockBegin::Lot>(module, "Lot")
      .value("ONLY", MoeBlockBegin::Lot::kOnly)
      .value("FIRST", MoeBlockBegin::Lot::kFirst)
      .value("LATER", MoeBlockBegin::Lot::kLater);

  module.attr("LOT_SLOTS") = MoeBlockBegin::kLotSlots;
  module.attr("LOT_EXPERTS") = MoeBlockBegin::kLotExperts;

  nb::class_<ExpertLayout>(module, "ExpertLayout")
      .def(nb::init<MatrixLayout, MatrixLayout, MatrixLayout>(), "gate"_a, "up"_a, "down"_a)
      .def_ro("gate", &ExpertLayout::gate)
      .def_ro("up", &ExpertLayout::up)
      .def_ro("down", &ExpertLayout::down);
}

void bind_rowwise(RecordingClass& recording) {
  bind<Embed, Matrix, Tensor, Tensor>(recording, "embed", "table"_a, "ids"_a, "out"_a);
  bind<Matmul, Tensor, Matrix, Index, Tensor>(recording, "matmul", "x"_a, "weights"_a, "heads"_a,
                                              "out"_a);
  bind<Copy, Tensor, Tensor>(recording, "copy", "x"_a, "out"_a);
  bind<Scale, Tensor, float, Tensor>(recording, "scale", "x"_a, "factor"_a, "out"_a);
  bind<Add, Tensor, Tensor, float, Tensor>(recording, "add", "x"_a, "y"_a, "factor"_a, "out"_a);
  bind<Clamp, Tensor, float, bool, Tensor>(recording, "clamp", "x"_a, "limit"_a, "soft"_a, "out"_a);
  bind<PositionScale, Tensor, Spans, float, float, Tensor>(
      recording, "position_scale", "x"_a, "spans"_a, "slope"_a, "floor"_a, "out"_a);
  bind<Gate, Tensor, Tensor, Activation, Tensor>(recording, "gate", "gate"_a, "up"_a,
                                                 "activation"_a, "out"_a);
  bind<RmsNorm, Tensor, Tensor, float, Tensor>(recording, "rms_norm", "x"_a, "weight"_a,
                                               "epsilon"_a, "out"_a);
  bind<LayerNorm, Tensor, Tensor, Tensor, float, Tensor>(recording, "layer_norm", "x"_a, "weight"_a,
                                                         "bias"_a, "epsilon"_a, "out"_a);
  bind<Rope, Tensor, Tensor, Spans, Index, bool, Tensor>(recording, "rope", "x"_a, "frequencies"_a,
                                                         "spans"_a, "rows_per_position"_a,
                                                         "interleaved"_a, "out"_a);
  bind<AttnResMix, Tensor, Tensor, Tensor, float, Tensor>(
      recording, "attn_res_mix", "blocks"_a, "running"_a, "scorer"_a, "epsilon"_a, "out"_a);
}

void bind_kda(RecordingClass& recording) {
  bind<ShortConv, Tensor, Tensor, Slots, Index, bool, Tensor>(
      recording, "short_conv", "x"_a, "taps"_a, "slots"_a, "window_offset"_a, "advance"_a, "out"_a);
  bind<KdaConvSilu, Tensor, Tensor, Tensor, Tensor>(recording, "kda_conv_silu", "x"_a, "taps"_a,
                                                    "window"_a, "out"_a);
  bind<KdaL2Norm, Tensor, float, Tensor>(recording, "kda_l2_norm", "x"_a, "factor"_a, "out"_a);
  bind<KdaState, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>(
      recording, "kda_state", "q"_a, "k"_a, "v"_a, "decay"_a, "beta"_a, "state"_a, "out"_a);
  bind<KdaStep, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float, float, bool,
       bool, Slots, Index, Index, bool, Tensor>(
      recording, "kda_step", "qkv"_a, "decay_logit"_a, "beta_logit"_a, "gate_logit"_a, "taps"_a,
      "decay_bias"_a, "log_rate"_a, "norm_weight"_a, "log_floor"_a, "epsilon"_a, "silu_gate"_a,
      "cyclic_keys"_a, "slots"_a, "window_offset"_a, "state_offset"_a, "advance"_a, "out"_a);
}

void bind_attention(RecordingClass& recording) {
  bind<KvWrite, Tensor, Tensor, Spans, Pages, Tensor>(recording, "kv_write", "first"_a, "second"_a,
                                                      "spans"_a, "pages"_a, "overflow"_a);
  bind<KvClear, Tensor, Index, Index, Index>(recording, "kv_clear", "cache"_a, "kv_heads"_a,
                                             "begin"_a, "end"_a);
  bind<IndexSelect, Tensor, Tensor, Pages, Spans, Tensor>(
      recording, "index_select", "q"_a, "head_weights"_a, "keys"_a, "spans"_a, "out"_a);
  bind<Attention, Tensor, Pages, Index, Index, float, Spans, MaybeTensor, Index, MaybeTensor,
       MaybeTensor, Tensor>(recording, "attention", "q"_a, "pages"_a, "heads"_a, "value_offset"_a,
                            "scale"_a, "spans"_a, "selected"_a.none(), "window"_a, "sinks"_a.none(),
                            "distance_bias"_a.none(), "out"_a);
}

void bind_moe(RecordingClass& recording) {
  bind<Route, Tensor, MaybeTensor, Route::Scoring, bool, float, Tensor, Tensor, MaybeTensor,
       MaybeTensor>(recording, "route", "logits"_a, "bias"_a.none(), "scoring"_a, "normalize"_a,
                    "scale"_a, "ids"_a, "weights"_a, "shared_weights"_a.none(),
                    "expert_scales"_a.none());
  bind<MoeBlockBegin, Tensor, Tensor, Tensor, Storage, ExpertLayout, Activation, MaybeTensor,
       Tensor, MoeBlockBegin::Lot>(recording, "moe_block_begin", "x"_a, "ids"_a, "table"_a,
                                   "storage"_a, "layout"_a, "activation"_a, "biases"_a.none(),
                                   "outputs"_a, "lot"_a);
  bind<MoeBlockEnd, Tensor, Tensor, Tensor>(recording, "moe_block_end", "outputs"_a, "weights"_a,
                                            "out"_a);
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_state(module);
  bind_arguments(module);
  nb::exception<ScratchFullError>(module, "ScratchFullError");
  nb::class_<Temporaries>(module, "Temporaries")
      .def(nb::init<>())
      .def_rw("most_bytes", &Temporaries::most_bytes)
      .def_prop_ro("held_bytes", &Temporaries::held_bytes);
  RecordingClass recording(module, "Recording");
  recording.def(nb::init<bool, std::shared_ptr<Temporaries>, bool>(), "steady"_a = false,
                "temporaries"_a.none() = nb::none(), "as_alone"_a = false);
  recording.def("__len__", [](const Recording& self) { return self.operations.size(); });
  bind_rowwise(recording);
  bind_kda(recording);
  bind_attention(recording);
  bind_moe(recording);
  bind<Draw, Tensor, Tensor, Tensor>(recording, "draw", "logits"_a, "requests"_a, "out"_a);
}

}  // namespace colibri::python
