#include "io/save.hpp"

#include "engine/packers/packer.hpp"
#include "io/compressed_format.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"
#include "io/shards.hpp"
#include "plan/extents.hpp"
#include "system/atomic_file.hpp"

#include <ferry/error.hpp>
#include <ferry/save.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace ferry {
namespace detail {
namespace {

class writing_packer final : public host_packer {
 public:
  writing_packer(const atomic_file& file, pack_map map) : file_(file), map_(std::move(map)) {}

  /// File systems let one thread write at a time, and the others would only be kept from other
  /// copies.
  [[nodiscard]] int max_threads() const noexcept override { return 4; }

  /// Saved arrays are dense, so every piece is.
  void move(byte_range range, std::byte* packed, stores /*kind*/) const override {
    map_.for_each_part(range, packed, [this](position start, std::byte* from, auto bytes, auto*) {
      file_.write_at(static_cast<std::ptrdiff_t>(start), {from, static_cast<std::size_t>(bytes)});
    });
  }

 private:
  const atomic_file& file_;
  pack_map map_;
};

struct output_file final : file_access {
  explicit output_file(const std::filesystem::path& path)
      : file(path, atomic_file::writes::anywhere) {}

  [[nodiscard]] std::unique_ptr<host_packer> packer(pack_map map) const override {
    return std::make_unique<writing_packer>(file, std::move(map));
  }

  atomic_file file;
};

tensor_info info_of(const array_to_save& array) {
  const owned_layout& elements = array.source.elements;
  if (array.source.end.is_plain_memory()) {
    checked_bytes(elements, "array");
  }
  if (elements.extents.size() > max_stored_axes) {
    throw invalid_argument(fmt::format("ferry::save: an array has {} axes, and files hold {}",
                                       elements.extents.size(), max_stored_axes));
  }
  return {array.name, array.type, elements.extents};
}

void write_file(const std::filesystem::path& path, const std::string& header,
                std::span<const array_to_save> arrays, cudaStream_t stream,
                const progress_function& progress) {
  const auto output = std::make_shared<output_file>(path);
  copy_description all;
  std::ptrdiff_t end = std::ssize(header);
  for (const array_to_save& each : arrays) {
    typed_array stored = dense_array(nullptr, each.type, each.source.elements.extents);
    stored.end = {in_file{output}, raw_bytes(), static_cast<std::uint64_t>(end)};
    all.add(each.source, stored);
    end += stored.elements.bytes();
  }
  output->file.reserve(end);
  output->file.write_at(0, std::as_bytes(std::span(header)));
  copy(all, stream, completion::everything, progress);
  output->file.commit();
}

std::string checked_npy_header(const std::filesystem::path& path, const array_to_save& array) {
  if (has_suffix(path, ".safetensors")) {
    throw invalid_argument(fmt::format(
        "ferry::save: '{}' would hold named arrays; give this one a name, or save it as .npy",
        path.filename().string()));
  }
  return npy_header(info_of(array));
}

/// Also puts `arrays` into the file's order.
std::string checked_safetensors_header(const std::filesystem::path& path,
                                       std::vector<array_to_save>& arrays,
                                       const file_metadata& metadata) {
  if (has_suffix(path, ".npy") || has_suffix(path, ".npz")) {
    throw invalid_argument(fmt::format(
        "ferry::save: '{}' is the name of a NumPy file, but named arrays are saved as safetensors; "
        "end the name in .safetensors, or pass one array",
        path.filename().string()));
  }
  // The format has no padding, so this is what aligns each array for readers that map the file.
  std::ranges::stable_sort(arrays, std::greater(), [](const array_to_save& each) {
    return std::countr_zero(size_of(each.type));
  });
  std::vector<tensor_info> infos;
  std::ranges::transform(arrays, std::back_inserter(infos), info_of);
  return safetensors_header(infos, metadata);
}

}  // namespace

void save_npy(const std::filesystem::path& path, const array_to_save& array, cudaStream_t stream,
              const progress_function& progress) {
  write_file(path, checked_npy_header(path, array), {&array, 1}, stream, progress);
}

void save_safetensors(const std::filesystem::path& path, std::vector<array_to_save> arrays,
                      const file_metadata& metadata, cudaStream_t stream,
                      const progress_function& progress) {
  const std::string header = checked_safetensors_header(path, arrays, metadata);
  write_file(path, header, arrays, stream, progress);
}

std::vector<tensor_info> checked_compressed_infos(const std::filesystem::path& path,
                                                  std::span<const array_to_save> arrays) {
  if (has_suffix(path, ".safetensors") || has_suffix(path, ".npy") || has_suffix(path, ".npz")) {
    throw invalid_argument(fmt::format(
        "ferry::save: '{}' is the name of an ordinary file, but only ferry reads a compressed one; "
        "end the name in {}",
        path.filename().string(), compressed_extension));
  }
  std::vector<tensor_info> infos;
  std::ranges::transform(arrays, std::back_inserter(infos), info_of);
  return infos;
}

void require_savable(const std::filesystem::path& path, std::vector<array_to_save> arrays,
                     const std::optional<file_metadata>& metadata, bool compress) {
  if (compress) {
    static_cast<void>(compressed_front(checked_compressed_infos(path, arrays), metadata));
  } else {
    static_cast<void>(metadata ? checked_safetensors_header(path, arrays, *metadata)
                               : checked_npy_header(path, arrays.at(0)));
  }
  if (std::error_code ignored; std::filesystem::is_fifo(path, ignored)) {
    throw file_error(std::make_error_code(std::errc::invalid_seek),
                     fmt::format("ferry: cannot write '{}': it is a pipe, and arrays are not "
                                 "written in order; name a file",
                                 path.string()));
  }
  atomic_file::require_writable(path);
}

void save(const std::filesystem::path& path, const layout& elements, dtype type,
          cudaStream_t stream) {
  save_npy(path, {"", {owned_layout(elements), type}, type}, stream);
}

}  // namespace detail

named_array::named_array(std::string name, const detail::layout& elements, dtype type)
    : info_{std::move(name), type, {elements.extents.begin(), elements.extents.end()}},
      data_(elements.data),
      strides_(elements.strides.begin(), elements.strides.end()) {}

named_array::named_array(std::string name, const tensor& array)
    : named_array(std::move(name),
                  detail::dense_array(array.data(), array.type(), array.extents()).elements,
                  array.type()) {}

void save(const std::filesystem::path& path, const std::vector<named_array>& arrays,
          const file_metadata& metadata, const save_options& options, stream_ref stream) {
  std::vector<detail::array_to_save> erased;
  for (const named_array& each : arrays) {
    const auto& [name, type, extents] = each.info_;
    const detail::owned_layout elements(
        {each.data_, static_cast<std::ptrdiff_t>(size_of(type)), extents, each.strides_});
    erased.push_back({name, {elements, type}, type});
  }
  if (options.compress) {
    detail::save_compressed(path, erased, metadata, stream.get());
  } else {
    detail::save_safetensors(path, std::move(erased), metadata, stream.get());
  }
}

void save(const std::filesystem::path& path, const std::vector<named_array>& arrays,
          const file_metadata& metadata, stream_ref stream) {
  save(path, arrays, metadata, save_options(), stream);
}

void save(const std::filesystem::path& path, const tensor_map& tensors,
          const file_metadata& metadata, stream_ref stream) {
  save(path, tensors, metadata, save_options(), stream);
}

void save(const std::filesystem::path& path, const tensor_map& tensors,
          const file_metadata& metadata, const save_options& options, stream_ref stream) {
  if (const auto only = tensors.find(""); !options.compress && tensors.size() == 1 &&
                                          only != tensors.end() && metadata.empty() &&
                                          detail::has_suffix(path, ".npy")) {
    const tensor& array = only->second;
    detail::save_npy(
        path, {"", detail::dense_array(array.data(), array.type(), array.extents()), array.type()},
        stream.get());
    return;
  }
  std::vector<named_array> arrays;
  arrays.reserve(tensors.size());
  for (const auto& [name, array] : tensors) {
    arrays.emplace_back(name, array);
  }
  save(path, arrays, metadata, options, stream);
}

}  // namespace ferry
