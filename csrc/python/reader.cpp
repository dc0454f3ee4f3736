#include "io/reader.h"

#include <nanobind/stl/filesystem.h>

#include "io/file.h"
#include "python/bindings.h"

namespace colibri::python {

void bind_reader(nb::module_& module) {
  using io::Reader;
  using io::Transfer;
  module.attr("READ_ALIGNMENT") = io::kReadAlignment;

  nb::class_<Transfer>(module, "Transfer")
      .def_static("copy", &Transfer::copy, "path"_a, "offset"_a, "size"_a, "buffer"_a,
                  "buffer_offset"_a, "padded"_a = false)
      .def_static("convert", &Transfer::convert, "path"_a, "offset"_a, "stored_format"_a,
                  "target"_a, "name"_a)
      .def_static("block_scales", &Transfer::block_scales, "path"_a, "offset"_a, "target"_a)
      .def_static("widen", &Transfer::widen, "path"_a, "offset"_a, "bits"_a, "target"_a)
      .def_ro("size", &Transfer::size);

  nb::class_<io::Copy>(module, "Copy")
      .def(nb::init<std::filesystem::path, int>(), "path"_a, "drive"_a);

  // Short, so that Python gets to see Ctrl-C while a drive is slow.
  const auto collect = [](Reader& reader, bool wait) {
    return reader.collect(std::chrono::milliseconds(wait ? 100 : 0));
  };
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<int, bool, const std::vector<io::Copies>&>(), "threads"_a, "unbuffered"_a,
           "shards"_a = nb::tuple())
      .def("submit", &Reader::submit, "ticket"_a, "transfers"_a, "background"_a = false)
      .def("promote", &Reader::promote, "ticket"_a)
      .def("withdraw", &Reader::withdraw, "ticket"_a)
      .def("collect", collect, "wait"_a = true, WithoutGil())
      .def("cancel", &Reader::cancel, WithoutGil())
      .def("counters", &Reader::counters);
}

}  // namespace colibri::python
