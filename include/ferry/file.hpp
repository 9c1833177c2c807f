#pragma once

#include <ferry/detail/config.hpp>
#include <ferry/dtype.hpp>
#include <ferry/file_view.hpp>

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry {
namespace detail {
class catalog;
}  // namespace detail

/// An array in a file. That of a `.npy` file has an empty name.
struct tensor_info {
  std::string name;
  dtype type;
  std::vector<std::ptrdiff_t> extents;
};

using file_metadata = std::map<std::string, std::string>;

/// The arrays of a `.npy` or safetensors file, or of a sharded model. Copies share the open files.
class FERRY_API file {
 public:
  /// For `open`.
  explicit file(std::shared_ptr<const detail::catalog> contents) noexcept
      : contents_(std::move(contents)) {}
  file(const file&) = default;
  file& operator=(const file&) = default;
  ~file() = default;

  /// In the order of their data.
  [[nodiscard]] std::span<const tensor_info> tensors() const noexcept;
  [[nodiscard]] const file_metadata& metadata() const noexcept;

  /// @throws invalid_argument if there is no such array, or it has another type or rank.
  template <class T, int Rank>
  [[nodiscard]] file_view<T, Rank> get(std::string_view name = {}) const {
    return find<T, Rank>(name, false);
  }

  /// The same, but a float of 16 bits or more may be read as any other, rounded to nearest.
  template <class T, int Rank>
  [[nodiscard]] file_view<T, Rank> converted(std::string_view name = {}) const {
    return find<T, Rank>(name, true);
  }

 private:
  template <class T, int Rank>
  [[nodiscard]] file_view<T, Rank> find(std::string_view name, bool may_convert) const {
    dims<Rank> extents;
    dims<Rank> strides;
    detail::stored_form form =
        describe(name, dtype_of<T>, may_convert, {&extents[0], Rank}, {&strides[0], Rank});
    return {std::move(form), extents, strides};
  }

  [[nodiscard]] detail::stored_form describe(std::string_view name, dtype wanted, bool may_convert,
                                             std::span<std::ptrdiff_t> extents,
                                             std::span<std::ptrdiff_t> strides) const;

  std::shared_ptr<const detail::catalog> contents_;
};

/// Reads and checks the headers of a `.npy` or safetensors file, of a sharded model's index file,
/// or of the model in a folder. The format is told by content. It reads no data and needs no GPU.
///
/// @throws file_error, naming the file and the cause.
[[nodiscard]] FERRY_API file open(const std::filesystem::path& path);

}  // namespace ferry
