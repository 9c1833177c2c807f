#pragma once

#include <ferry/copy.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/device.hpp>
#include <ferry/dtype.hpp>
#include <ferry/file.hpp>
#include <ferry/view.hpp>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry {

/// Owns a dense, row-major array whose type and rank are known only at run time, as `load` returns
/// it. Move-only.
///
/// It is valid on every stream. Its memory is reused only after the work queued before its release.
class FERRY_API tensor {
 public:
  /// Allocates uninitialised elements on a GPU, or in ordinary host memory if `device` is `cpu`.
  ///
  /// @throws invalid_argument if an extent is negative, the size overflows, or the GPU does not
  ///         exist.
  /// @throws out_of_memory if the memory has run out.
  tensor(dtype type, std::vector<std::ptrdiff_t> extents, device_id device);
  /// Takes the elements of another tensor, whose `data()` becomes null.
  tensor(tensor&&) noexcept = default;
  /// Releases its own elements, and takes those of another tensor.
  tensor& operator=(tensor&&) noexcept = default;
  /// Releases the elements.
  ~tensor() = default;

  /// The type of the elements.
  [[nodiscard]] dtype type() const noexcept { return type_; }
  /// The length of each axis, slowest first.
  [[nodiscard]] std::span<const std::ptrdiff_t> extents() const noexcept { return extents_; }
  /// The GPU that holds the elements, or `cpu`.
  [[nodiscard]] device_id device() const noexcept { return device_; }
  /// The address of the first element.
  [[nodiscard]] void* data() noexcept { return data_.get(); }
  /// The address of the first element, read-only.
  [[nodiscard]] const void* data() const noexcept { return data_.get(); }
  /// The number of bytes in the elements.
  [[nodiscard]] std::size_t size_bytes() const;

  /// A typed view of the elements, for `copy` or a kernel. The tensor must outlive it.
  ///
  /// @throws invalid_argument if the tensor has another type or rank.
  template <class T, int Rank>
  [[nodiscard]] view<T, Rank> as() {
    return {static_cast<T*>(data()), checked_extents<Rank>(dtype_of<T>)};
  }

  /// A read-only typed view, with the same checks.
  template <class T, int Rank>
  [[nodiscard]] view<const T, Rank> as() const {
    return {static_cast<const T*>(data()), checked_extents<Rank>(dtype_of<T>)};
  }

 private:
  template <int Rank>
  [[nodiscard]] dims<Rank> checked_extents(dtype wanted) const {
    dims<Rank> extents;
    describe(wanted, {&extents[0], Rank});
    return extents;
  }

  void describe(dtype wanted, std::span<std::ptrdiff_t> extents) const;

  dtype type_;
  std::vector<std::ptrdiff_t> extents_;
  device_id device_;
  std::shared_ptr<void> data_;
};

/// Tensors by name. The array of a `.npy` file has the empty name.
using tensor_map = std::map<std::string, tensor>;

/// Where `load` puts the arrays, what it converts, and how it reports progress.
struct load_options {
  /// A GPU, or `cpu`. By default, the current GPU.
  std::optional<device_id> device = std::nullopt;

  /// The type that float16, bfloat16, float32 and float64 arrays become, which must be one of those
  /// four. Other arrays keep their type.
  std::optional<dtype> float_type = std::nullopt;

  /// Called with the bytes read and their total, on the caller's thread, ten times a second and at
  /// the end. It cancels the load by throwing.
  std::function<void(std::size_t done, std::size_t total)> progress = nullptr;
};

/// Loads every array of a file or a model into new tensors, as one batch, and waits for them.
///
/// It does not wait for the work on the caller's streams. It needs a GPU even to load to `cpu`.
///
/// @param path Anything that `open` takes.
/// @param options The device, the float type and a progress callback.
/// @throws file_error if a file is missing, unreadable or damaged; it names the file and the cause.
/// @throws invalid_argument if the GPU does not exist, or `float_type` is not allowed.
/// @throws out_of_memory if the arrays do not fit.
[[nodiscard]] FERRY_API tensor_map load(const std::filesystem::path& path,
                                        const load_options& options = {});

/// Loads one array into a new ferry array, after the work queued on the default stream, and waits
/// for it: `load<device_array<float, 2>>(path)`.
///
/// @param path Anything that `open` takes.
/// @param name The array's name. Leave it out for a `.npy` file.
/// @throws file_error if a file is missing, unreadable or damaged.
/// @throws invalid_argument if there is no such array, or it has another type or rank.
template <class Array, detail::stream_zero Zero = detail::callers_stream_zero>
[[nodiscard]] Array load(const std::filesystem::path& path, std::string_view name = {}) {
  const auto source = ferry::open(path).get<typename Array::value_type, Array::rank>(name);
  Array loaded(source.extents());
  detail::erase_and_copy(source, loaded, {nullptr, Zero}, detail::completion::everything);
  return loaded;
}

}  // namespace ferry
