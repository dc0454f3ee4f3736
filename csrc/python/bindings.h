// The parts of the native module. Bindings validate, release the GIL and call; they hold no logic.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "core/backend.h"

namespace colibri::python {

namespace nb = nanobind;
using namespace nb::literals;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using ByteArray = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstByteArray = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void bind_formats(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_backends(nb::module_& module);
void bind_reader(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace colibri::python
