#include "io/reader.h"

#include <nanobind/stl/filesystem.h>

#include "core/process.h"
#include "io/checksum.h"
#include "io/file.h"
#include "python/bindings.h"

namespace colibri::python {
namespace {

using io::File;
using io::Transfer;
using SumArray = nb::ndarray<std::uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void bind_checksums(nb::module_& module) {
  module.attr("CHECKSUM_BLOCK") = io::kChecksumBlock;
  module.def(
      "crc32c",
      [](ConstByteArray content, std::uint32_t before, bool plain) {
        return (plain ? io::plain_crc32c : io::crc32c)({content.data(), content.size()}, before);
      },
      "content"_a, "before"_a = 0, "plain"_a = false,
      nb::sig("def crc32c(content: bytes | numpy.typing.NDArray[numpy.uint8], before: int = 0, "
              "plain: bool = False) -> int"));
  module.def(
      "add_to_checksums",
      [](const SumArray& sums, Index offset, const ConstByteArray& content) {
        io::add_to_checksums({sums.data(), sums.size()}, offset, {content.data(), content.size()});
      },
      "sums"_a.noconvert(), "offset"_a, "content"_a, WithoutGil());
}

// Files and watches are owned by C++, so that a reader's thread needs no GIL to let go of one.
void bind_file(nb::module_& module) {
  using io::WriteWatch;
  nb::class_<WriteWatch>(module, "WriteWatch").def(nb::new_([] {
    return std::make_shared<WriteWatch>();
  }));

  const auto open = [](std::filesystem::path path, std::shared_ptr<WriteWatch> watch) {
    return std::make_shared<File>(std::move(path), std::move(watch));
  };
  const auto read = [](File& file, Index offset, const ByteArray& target) {
    file.read(offset, {target.data(), target.size()}, static_cast<Index>(target.size()), false);
  };
  nb::class_<File>(module, "File")
      .def(nb::new_(open), "path"_a, "watch"_a = nb::none())
      .def_prop_ro("path", &File::path)
      .def_prop_ro("size", [](const File& file) { return file.opened().size; })
      .def_prop_ro("mtime_ns", [](const File& file) { return file.opened().mtime_ns; })
      .def_prop_ro("ctime_ns", [](const File& file) { return file.opened().ctime_ns; })
      .def_prop_ro("device", [](const File& file) { return file.opened().device; })
      .def_prop_ro("has_failed", &File::has_failed)
      .def_prop_ro("checksum_seed", &File::checksum_seed)
      .def_prop_ro("checked_bytes", &File::checked_bytes)
      .def("fileno", &File::descriptor)
      .def("expect_checksums", &File::expect_checksums, "table"_a, "seed"_a)
      .def("read", read, "offset"_a, "target"_a.noconvert(), WithoutGil());
}

}  // namespace

void bind_reader(nb::module_& module) {
  using io::Reader;
  module.attr("READ_ALIGNMENT") = io::kReadAlignment;
  bind_checksums(module);
  bind_file(module);

  // For a file that is no part of a model, and is held only as long as the transfer.
  const auto copy_by_name = [](std::filesystem::path path, Index offset, Index size,
                               std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded) {
    return Transfer::copy(std::make_shared<File>(std::move(path)), offset, size, std::move(buffer),
                          buffer_offset, padded);
  };
  nb::class_<Transfer>(module, "Transfer")
      .def_static("copy", &Transfer::copy, "file"_a, "offset"_a, "size"_a, "buffer"_a,
                  "buffer_offset"_a, "padded"_a = false)
      .def_static("copy", copy_by_name, "file"_a, "offset"_a, "size"_a, "buffer"_a,
                  "buffer_offset"_a, "padded"_a = false)
      .def_static("convert", &Transfer::convert, "file"_a, "offset"_a, "stored_format"_a,
                  "target"_a, "name"_a)
      .def_static("block_scales", &Transfer::block_scales, "file"_a, "offset"_a, "target"_a)
      .def_static("widen", &Transfer::widen, "file"_a, "offset"_a, "bits"_a, "target"_a)
      .def_static("split_blocks", &Transfer::split_blocks, "file"_a, "offset"_a, "target"_a)
      .def_ro("size", &Transfer::size);

  nb::class_<io::Copy>(module, "Copy")
      .def(nb::init<std::shared_ptr<File>, int>(), "file"_a, "drive"_a);

  const auto start = [](int threads, bool unbuffered, const std::vector<io::Copies>& shards) {
    return owned_by_this_process(std::make_unique<Reader>(threads, unbuffered, shards));
  };
  // Short, so that Python gets to see Ctrl-C while a drive is slow.
  const auto collect = [](Reader& reader, bool wait) {
    return reader.collect(std::chrono::milliseconds(wait ? 100 : 0));
  };
  nb::class_<Reader>(module, "Reader")
      .def(nb::new_(start), "threads"_a, "unbuffered"_a, "shards"_a = nb::tuple())
      .def("submit", &Reader::submit, "ticket"_a, "transfers"_a, "background"_a = false)
      .def("promote", &Reader::promote, "ticket"_a)
      .def("withdraw", &Reader::withdraw, "ticket"_a)
      .def("collect", collect, "wait"_a = true, WithoutGil())
      .def("cancel", &Reader::cancel, WithoutGil())
      .def("counters", &Reader::counters);
}

}  // namespace colibri::python
