#include "core/sampling.h"

#include "python/bindings.h"

namespace colibri::python {

void bind_sampling(nb::module_& module) {
  using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  const auto draw = [](const Row& logits, const Row& weights, std::optional<Index> last_of_top_k,
                       double top_p, float min_weight, std::uint64_t seed) {
    return draw_token({logits.data(), logits.size()}, {weights.data(), weights.size()},
                      {last_of_top_k, top_p, min_weight}, seed);
  };
  module.def("draw_token", draw, "logits"_a, "weights"_a, "last_of_top_k"_a.none(), "top_p"_a,
             "min_weight"_a, "seed"_a, WithoutGil());
}

}  // namespace colibri::python
