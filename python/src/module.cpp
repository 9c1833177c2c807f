// The private module ferry._core. _core.pyi describes it, and the package checks its arguments.
#include "backend/handles.hpp"
#include "call.hpp"
#include "deferred_release.hpp"
#include "digests.hpp"
#include "dlpack.hpp"
#include "exit_status.hpp"
#include "file_views.hpp"
#include "gil.hpp"
#include "many_arrays.hpp"
#include "memory/device_pool.hpp"
#include "memory/pinned_cache.hpp"
#include "pinned_range.hpp"
#include "plan/dtypes.hpp"
#include "swap/host_copy.hpp"
#include "swap_pools.hpp"
#include "system/byte_size.hpp"
#include "system/pages.hpp"
#include "system/unreported_failure.hpp"

#include <ferry/compressed_array.hpp>
#include <ferry/error.hpp>
#include <ferry/pool.hpp>
#include <ferry/stream.hpp>
#include <ferry/version.hpp>

#include <fmt/format.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace ferry::python {
namespace {

using namespace nb::literals;
using detail::memory_kind;

/// Messages quote paths and damaged files, which need not be UTF-8.
nb::object message_of(const std::exception& failure) {
  const std::string_view text = failure.what();
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const file_error& failure) {
    if (failure.code()) {
      // With a number, OSError becomes FileNotFoundError and the like.
      PyErr_SetObject(PyExc_OSError,
                      nb::make_tuple(failure.code().value(), message_of(failure)).ptr());
    } else {
      PyErr_SetObject(PyExc_ValueError, message_of(failure).ptr());
    }
  } catch (const refused_pair& failure) {
    const nb::object error = nb::handle(PyExc_ValueError)(message_of(failure));
    error.attr("_ferry_pair") = failure.position;
    PyErr_SetObject(PyExc_ValueError, error.ptr());
  } catch (const overlap_error& failure) {
    const nb::object error = nb::handle(PyExc_ValueError)(message_of(failure));
    error.attr("_ferry_overlap") =
        nb::make_tuple(failure.writer(), failure.other(), failure.other_writes());
    if (failure.writer() == failure.other()) {
      error.attr("_ferry_pair") = failure.writer();
    }
    PyErr_SetObject(PyExc_ValueError, error.ptr());
  } catch (const invalid_argument& failure) {
    PyErr_SetObject(PyExc_ValueError, message_of(failure).ptr());
  } catch (const out_of_memory& failure) {
    PyErr_SetObject(PyExc_MemoryError, message_of(failure).ptr());
  }
}

nb::tuple as_tuple(const extents& numbers) { return nb::tuple(nb::cast(numbers)); }

void bind_view(nb::module_& core) {
  nb::enum_<memory_kind>(core, "Kind")
      .value("host", memory_kind::pageable)
      .value("pinned", memory_kind::pinned)
      .value("device", memory_kind::device)
      .value("managed", memory_kind::managed);

  nb::enum_<matmul_kernel>(core, "MatmulKernel")
      .value("automatic", matmul_kernel::automatic)
      .value("tuned", matmul_kernel::tuned)
      .value("tiled", matmul_kernel::tiled)
      .value("naive", matmul_kernel::naive)
      .value("tensor", matmul_kernel::tensor);

  nb::class_<array_view>(core, "View")
      .def_static(
          "at",
          [](std::uintptr_t address, std::string_view name, const extents& shape,
             const std::optional<extents>& strides, bool read_only, nb::object owner) {
            const dtype type = dtype_named(name);
            // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has addresses as integers
            auto* data = reinterpret_cast<void*>(address);
            return array_view{{layout_at(data, type, shape, strides), type},
                              read_only,
                              nullptr,
                              std::move(owner)};
          },
          "address"_a, "dtype"_a, "shape"_a, "strides"_a.none(), "read_only"_a, "owner"_a)
      .def_static("of_buffer", view_of_buffer)
      .def_static("of_capsule", view_of_capsule)
      .def_static(
          "new",
          [](memory_kind kind, std::string_view type, const extents& shape,
             std::optional<int> device) {
            return new_array(kind, dtype_named(type), shape, device);
          },
          "kind"_a, "dtype"_a, "shape"_a, "device"_a.none())
      .def_static(
          "new_compressed",
          [](std::string_view type, const extents& shape, std::optional<int> device) {
            return new_compressed_array(dtype_named(type), shape, device);
          },
          "dtype"_a, "shape"_a, "device"_a = nb::none())
      .def("part", part_of)
      .def_prop_ro("address",
                   [](const array_view& self) {
                     return reinterpret_cast<std::uintptr_t>(self.side.elements.data);
                   })
      .def_prop_ro("shape",
                   [](const array_view& self) { return as_tuple(self.side.elements.extents); })
      .def_prop_ro("strides",
                   [](const array_view& self) { return as_tuple(self.side.elements.strides); })
      .def_prop_ro("dtype", [](const array_view& self) { return name_of(self.side.type); })
      .def_prop_ro("itemsize", [](const array_view& self) { return size_of(self.side.type); })
      .def_prop_ro("kind",
                   [](const array_view& self) {
                     return self.memory ? std::optional(self.memory->kind) : std::nullopt;
                   })
      .def_prop_ro("device", device_of)
      .def_prop_ro("in_file",
                   [](const array_view& self) { return self.side.end.file() != nullptr; })
      .def_prop_ro("in_memory",
                   [](const array_view& self) { return self.side.end.is_plain_memory(); })
      .def_prop_ro("swapped", [](const array_view& self) { return self.side.swapped; })
      .def_rw("read_only", &array_view::read_only)
      .def("request_huge_pages",
           [](const array_view& self) {
             if (self.side.end.is_plain_memory()) {
               detail::request_huge_pages(self.side.elements.data,
                                          static_cast<std::size_t>(self.side.elements.bytes()));
             }
           })
      .def("stored_bytes",
           [](const array_view& self) {
             std::size_t bytes = 0;
             if (const detail::compressed_tiles* tiles = self.side.end.tiles()) {
               without_gil([&] { bytes = stored_bytes_of(tiles->store.get()); });
             }
             return bytes;
           })
      .def("hand_out", hand_out, "stream"_a.none())
      .def("capsule", capsule_of);

  core.def("dense_views", dense_views);
  core.def("new_device_arrays", new_device_arrays);
  core.def("any_pinned", any_pinned);

  nb::class_<pinned_range>(core, "PinnedRange")
      .def(nb::init<array_view>())
      .def("close", &pinned_range::close);
}

void bind_conversions(nb::module_& core) {
  core.def("can_convert", [](std::string_view from, std::string_view to) {
    return detail::conversion{dtype_named(from), dtype_named(to)}.is_possible();
  });
  core.def("converted", [](std::string_view from, std::string_view to, bool one_of_many) {
    try {
      if (!one_of_many) {
        detail::conversion{dtype_named(from), dtype_named(to)}.require_possible();
      }
      return name_of(detail::type_among_several(dtype_named(from), dtype_named(to)));
    } catch (const invalid_argument& refusal) {
      throw nb::type_error(refusal.what());
    }
  });
}

void bind_calls(nb::module_& core) {
  nb::class_<pending_copy>(core, "PendingCopy")
      .def("done", &pending_copy::done)
      .def("wait", &pending_copy::wait);
  core.def("keep_unreported_failure", detail::keep_unreported_failure);
  core.def("leave_unreported_failures_to_other_threads",
           detail::leave_unreported_failures_to_other_threads);
  core.def("raise_unreported_failure", detail::throw_unreported_failure);

  nb::class_<call>(core, "Call")
      .def(nb::init<std::uintptr_t, std::optional<int>, bool>(), "stream"_a, "device"_a.none(),
           "stream_named"_a)
      .def_prop_ro("stream", &call::stream)
      .def_prop_ro("device", &call::device)
      .def_rw("stream_named", &call::stream_named)
      .def("follow", &call::follow)
      .def("copy", &call::copy, "pairs"_a, "src_index"_a = nb::none(), "dst_index"_a = nb::none(),
           "progress"_a = nb::none())
      .def("restore", &call::restore, "pairs"_a, "progress"_a.none())
      .def("copy_async", &call::copy_async, "pairs"_a, "src_index"_a.none(), "dst_index"_a.none())
      .def("matmul", &call::matmul, "a"_a, "b"_a, "c"_a, "kernel"_a, "device_memory_limit"_a.none())
      .def("save", &call::save, "path"_a, "arrays"_a, "metadata"_a.none(), "compress"_a,
           "progress"_a.none());

  core.def("require_savable", require_savable, "path"_a, "arrays"_a, "metadata"_a.none(),
           "compress"_a);
  core.def("upload", upload);
  core.def("upload_to", upload_to);
}

/// The end of the work that was queued on a stream.
struct mark {
  std::shared_ptr<detail::owned_event> event;
};

void bind_devices(nb::module_& core) {
  nb::class_<stream>(core, "Stream")
      .def("__init__", [](stream* self, int device) { new (self) stream(device_id(device)); })
      .def_prop_ro("handle",
                   [](const stream& self) { return reinterpret_cast<std::uintptr_t>(self.get()); });

  nb::class_<mark>(core, "Mark")
      .def("__init__",
           [](mark* self, std::uintptr_t stream, int device) {
             new (self)
                 mark{detail::record_event(stream_at(stream), device, detail::active_backend())};
           })
      .def("make_wait",
           [](const mark& self, std::uintptr_t stream, int device) {
             without_gil([&] {
               const detail::device_scope scope(device, detail::active_backend());
               detail::active_backend().wait(stream_at(stream), self.event->get());
             });
           })
      .def("done",
           [](const mark& self) { return detail::active_backend().done(self.event->get()); })
      .def("wait", [](const mark& self) {
        without_gil([&] { detail::active_backend().synchronize(self.event->get()); });
      });

  core.def("device_count", device_count);
  core.def("current_device", [] { return current_device().get(); });
  core.def("set_device", [](int device) { detail::active_backend().set_device(device); });
  core.def("is_simulated",
           [] { return detail::active_backend().kind() == detail::backend_kind::host; });
  core.def("is_capturing", [](std::uintptr_t stream) {
    return detail::active_backend().is_capturing(stream_at(stream));
  });
  core.def("set_capture_probe", set_capture_probe);
}

void bind_memory(nb::module_& core) {
  core.def("parse_byte_size", detail::parse_byte_size);
  core.def("format_byte_size", detail::format_byte_size);
  core.def("host_bytes_left", detail::host_bytes_left);
  core.def("raise_pinned_cache_bound",
           [](std::size_t bytes) { detail::pinned_cache::get().raise_bound(bytes); });
  core.def("trim", [] {
    release_deferred();
    without_gil(trim);
  });
  core.def("trim_devices", [] {
    release_deferred();
    without_gil([] { detail::trim_devices(detail::active_backend()); });
  });
  core.def("stats", [] {
    release_deferred();
    pool_stats now;
    without_gil([&] { now = stats(); });
    return std::tuple(now.pinned_in_use, now.pinned_cached, now.pinned_staging, now.pinned_limit,
                      now.device_in_use, now.device_cached);
  });
}

}  // namespace
}  // namespace ferry::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's own signature
NB_MODULE(_core, core) {
  // Arrays that are alive at exit are no fault.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(ferry::python::translate);
  core.attr("version") =
      fmt::format("{}.{}.{}", FERRY_VERSION_MAJOR, FERRY_VERSION_MINOR, FERRY_VERSION_PATCH);
  core.def("require_dtype",
           [](std::string_view name) { return name_of(ferry::python::dtype_named(name)); });
  ferry::python::bind_conversions(core);
  ferry::python::bind_view(core);
  ferry::python::bind_file_views(core);
  ferry::python::bind_calls(core);
  ferry::python::bind_devices(core);
  ferry::python::bind_memory(core);
  ferry::python::bind_exit_status(core);
  ferry::python::bind_digests(core);
  ferry::python::bind_swap_pools(core);
}
