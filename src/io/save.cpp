#include "io/save.hpp"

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

class writing_end final : public host_end {
 public:
  writing_end(const atomic_file& file, leg positions)
      : file_(file), positions_(std::move(positions)) {}

  /// File systems let one thread write at a time, and the others would only be kept from other
  /// copies.
  [[nodiscard]] int most_threads() const noexcept override { return 4; }

  /// Saved arrays are dense, so every piece is.
  void move(byte_range range, std::byte* wire, stores /*kind*/) const override {
    positions_.for_each_piece(range, wire, [this](const piece& part) {
      file_.write_at(part.dst - unreal_address(), {part.src, static_cast<std::size_t>(part.bytes)});
    });
  }

 private:
  const atomic_file& file_;
  leg positions_;
};

struct output_file final : byte_store {
  explicit output_file(const std::filesystem::path& path)
      : file(path, atomic_file::writes::anywhere) {}

  [[nodiscard]] std::unique_ptr<host_end> open(leg positions) const override {
    return std::make_unique<writing_end>(file, std::move(positions));
  }

  atomic_file file;
};

tensor_info info_of(const array_to_save& array) {
  const region& elements = array.source.elements;
  checked_bytes(elements, "array");
  if (elements.extents.size() > most_stored_axes) {
    throw invalid_argument(fmt::format("ferry::save: an array has {} axes, and files hold {}",
                                       elements.extents.size(), most_stored_axes));
  }
  return {array.name, array.type, elements.extents};
}

void write_file(const std::filesystem::path& path, const std::string& header,
                std::span<const array_to_save> arrays, cudaStream_t stream,
                const progress_function& progress) {
  const auto output = std::make_shared<output_file>(path);
  typed_batch all;
  std::ptrdiff_t end = std::ssize(header);
  for (const array_to_save& each : arrays) {
    typed_side stored = dense_side(unreal_address() + end, each.type, each.source.elements.extents);
    stored.store = output;
    all.add(each.source, stored);
    end += stored.elements.bytes();
  }
  output->file.reserve(end);
  output->file.write_at(0, std::as_bytes(std::span(header)));
  all.run(stream, completion::everything, progress);
  output->file.commit();
}

}  // namespace

void save_npy(const std::filesystem::path& path, const array_to_save& array, cudaStream_t stream,
              const progress_function& progress) {
  if (has_suffix(path, ".safetensors")) {
    throw invalid_argument(fmt::format(
        "ferry::save: '{}' would hold named arrays; give this one a name, or save it as .npy",
        path.string()));
  }
  write_file(path, npy_header(info_of(array)), {&array, 1}, stream, progress);
}

void save_safetensors(const std::filesystem::path& path, std::vector<array_to_save> arrays,
                      const file_metadata& metadata, cudaStream_t stream,
                      const progress_function& progress) {
  if (has_suffix(path, ".npy") || has_suffix(path, ".npz")) {
    throw invalid_argument(fmt::format(
        "ferry::save: named arrays are saved as safetensors, which '{}' belies; end the name in "
        ".safetensors, or pass one array",
        path.string()));
  }
  // The format has no padding, so this is what aligns each array for readers that map the file.
  std::ranges::stable_sort(arrays, std::greater(), [](const array_to_save& each) {
    return std::countr_zero(size_of(each.type));
  });
  std::vector<tensor_info> infos;
  std::ranges::transform(arrays, std::back_inserter(infos), info_of);
  write_file(path, safetensors_header(infos, metadata), arrays, stream, progress);
}

void save(const std::filesystem::path& path, const layout& elements, dtype type,
          cudaStream_t stream) {
  save_npy(path, {"", {region(elements), type}, type}, stream);
}

}  // namespace detail

named_array::named_array(std::string name, const detail::layout& elements, dtype type)
    : info_{std::move(name), type, {elements.extents.begin(), elements.extents.end()}},
      data_(elements.data),
      strides_(elements.strides.begin(), elements.strides.end()) {}

named_array::named_array(std::string name, const tensor& array)
    : named_array(std::move(name),
                  detail::dense_side(array.data(), array.type(), array.extents()).elements,
                  array.type()) {}

void save(const std::filesystem::path& path, const std::vector<named_array>& arrays,
          const file_metadata& metadata, stream_ref stream) {
  std::vector<detail::array_to_save> erased;
  for (const named_array& each : arrays) {
    const auto& [name, type, extents] = each.info_;
    const detail::region elements(
        {each.data_, static_cast<std::ptrdiff_t>(size_of(type)), extents, each.strides_});
    erased.push_back({name, {elements, type}, type});
  }
  detail::save_safetensors(path, std::move(erased), metadata, stream.get());
}

void save(const std::filesystem::path& path, const tensor_map& tensors,
          const file_metadata& metadata, stream_ref stream) {
  if (const auto only = tensors.find(""); tensors.size() == 1 && only != tensors.end() &&
                                          metadata.empty() && detail::has_suffix(path, ".npy")) {
    const tensor& array = only->second;
    detail::save_npy(
        path, {"", detail::dense_side(array.data(), array.type(), array.extents()), array.type()},
        stream.get());
    return;
  }
  std::vector<named_array> arrays;
  arrays.reserve(tensors.size());
  for (const auto& [name, array] : tensors) {
    arrays.emplace_back(name, array);
  }
  save(path, arrays, metadata, stream);
}

}  // namespace ferry
