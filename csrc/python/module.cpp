#include "core/errors.h"
#include "python/bindings.h"

namespace colibri::python {
namespace {

void raise(const char* name, const char* message) {
  const nb::object type = nb::module_::import_("colibri_py.errors").attr(name);
  // A message may quote a path, which need not be UTF-8.
  const nb::object text = nb::steal(PyUnicode_DecodeFSDefault(message));
  PyErr_SetObject(type.ptr(), text.ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise("InputError", error.what());
  } catch (const CheckpointError& error) {
    raise("CheckpointError", error.what());
  } catch (const WatchdogError& error) {
    raise("WatchdogError", error.what());
  } catch (const DeviceError& error) {
    raise("DeviceError", error.what());
  } catch (const ComputeError& error) {
    raise("ComputeError", error.what());
  } catch (const std::bad_alloc&) {
    raise("ComputeError", "out of memory");
  }
}

}  // namespace
}  // namespace colibri::python

NB_MODULE(_native, module) {
  using namespace colibri::python;
  module.doc() = "The native module. Its stub is generated from csrc/python: see .ci/stub.";
  // A model that is still open when the interpreter exits is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_formats(module);
  bind_memory(module);
  bind_operations(module);
  bind_backends(module);
  bind_reader(module);
  bind_sampling(module);
}
