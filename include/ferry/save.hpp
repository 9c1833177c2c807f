#pragma once

#include <ferry/as_view.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/dtype.hpp>
#include <ferry/file.hpp>
#include <ferry/load.hpp>
#include <ferry/stream.hpp>

#include <cstddef>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace ferry {

class named_array;

namespace detail {
FERRY_API void save(const std::filesystem::path& path, const layout& elements, dtype type,
                    cudaStream_t stream);
}  // namespace detail

/// Writes arrays in any memory and with any strides as a safetensors file, after the work queued
/// on `stream`. On return the file is on disk. A failure or a kill leaves an earlier file whole.
///
/// @throws file_error; invalid_argument for a repeated name, a type that the format lacks, or a
///         path that ends in `.npy`.
FERRY_API void save(const std::filesystem::path& path, const std::vector<named_array>& arrays,
                    const file_metadata& metadata = {}, stream_ref stream = {nullptr});

/// An array and its name, for `save`: `{{"weight", w}, {"bias", b}}`. It borrows the elements.
class FERRY_API named_array {
 public:
  template <detail::viewable Array>
  named_array(std::string name, const Array& array)
      : named_array(std::move(name), detail::layout_of(as_view(array)),
                    dtype_of<typename detail::view_of<const Array>::value_type>) {}
  named_array(std::string name, const tensor& array);

 private:
  friend void save(const std::filesystem::path&, const std::vector<named_array>&,
                   const file_metadata&, stream_ref);

  named_array(std::string name, const detail::layout& elements, dtype type);

  tensor_info info_;
  std::byte* data_;
  std::vector<std::ptrdiff_t> strides_;
};

/// The same for what `load` returned.
FERRY_API void save(const std::filesystem::path& path, const tensor_map& tensors,
                    const file_metadata& metadata = {}, stream_ref stream = {nullptr});

/// Writes one array as a `.npy` file, in the same way.
///
/// @throws file_error; invalid_argument for a type that the format lacks, or a path that ends in
///         `.safetensors`.
template <detail::viewable Array>
void save(const std::filesystem::path& path, const Array& array, stream_ref stream = {nullptr}) {
  detail::save(path, detail::layout_of(as_view(array)),
               dtype_of<typename detail::view_of<const Array>::value_type>, stream.get());
}

}  // namespace ferry
