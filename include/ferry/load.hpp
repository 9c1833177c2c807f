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

/// Owns a dense, row-major array whose type and rank come from a file. Move-only, and valid on
/// every stream.
class FERRY_API tensor {
 public:
  /// Uninitialised, on a GPU or on `cpu`.
  tensor(dtype type, std::vector<std::ptrdiff_t> extents, device_id device);
  tensor(tensor&&) noexcept = default;
  tensor& operator=(tensor&&) noexcept = default;
  ~tensor() = default;

  [[nodiscard]] dtype type() const noexcept { return type_; }
  [[nodiscard]] std::span<const std::ptrdiff_t> extents() const noexcept { return extents_; }
  [[nodiscard]] device_id device() const noexcept { return device_; }
  [[nodiscard]] void* data() noexcept { return data_.get(); }
  [[nodiscard]] const void* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::size_t size_bytes() const;

  /// @throws invalid_argument if the tensor has another type or rank.
  template <class T, int Rank>
  [[nodiscard]] view<T, Rank> as() {
    return {static_cast<T*>(data()), checked_extents<Rank>(dtype_of<T>)};
  }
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

using tensor_map = std::map<std::string, tensor>;

struct load_options {
  /// A GPU, or `cpu`. By default, the current GPU.
  std::optional<device_id> device = std::nullopt;
  /// What the floats of 16 bits or more become. Other arrays keep their type.
  std::optional<dtype> float_type = std::nullopt;
  /// Gets the bytes read, on the caller's thread, ten times a second and at the end. It cancels
  /// by throwing.
  std::function<void(std::size_t done, std::size_t total)> progress = nullptr;
};

/// Loads every array of what `open` takes, as one batch, and waits for them.
///
/// @throws file_error, naming the file and the cause; out_of_memory.
[[nodiscard]] FERRY_API tensor_map load(const std::filesystem::path& path,
                                        const load_options& options = {});

/// Loads the array of a `.npy` file, or the named one of a model, into a new ferry array:
/// `load<device_array<float, 2>>(path)`.
///
/// @throws file_error; invalid_argument if the stored array has another type or rank.
template <class Array, detail::stream_zero Zero = detail::callers_stream_zero>
[[nodiscard]] Array load(const std::filesystem::path& path, std::string_view name = {}) {
  const auto source = ferry::open(path).get<typename Array::value_type, Array::rank>(name);
  Array loaded(source.extents());
  detail::erase_and_copy(source, loaded, {nullptr, Zero}, detail::completion::everything);
  return loaded;
}

}  // namespace ferry
