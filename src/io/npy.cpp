#include "io/npy.hpp"

#include "plan/dtypes.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <set>

namespace ferry::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "as on every machine with CUDA");

/// Reads the Python literal `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }`.
class header_reader {
 public:
  header_reader(const input_file& source, std::string_view text) : source_(source), rest_(text) {}

  void read_into(stored_array& array) {
    std::set<std::string_view> seen;
    expect("{");
    while (!take("}")) {
      const std::string_view key = string();
      expect(":");
      if (!seen.insert(key).second) {
        malformed("each key once");
      } else if (key == "descr") {
        read_type(array);
      } else if (key == "shape") {
        read_shape(array.info.extents);
      } else if (key != "fortran_order") {
        malformed("only 'descr', 'fortran_order' and 'shape'");
      } else if (array.column_major = take("True"); !array.column_major) {
        expect("False");
      }
      separator("}");
    }
    if (skip_space(); seen.size() != 3 || !rest_.empty()) {
      malformed("'descr', 'fortran_order' and 'shape', and nothing after them");
    }
  }

 private:
  void read_type(stored_array& array) {
    if (take("[") || take("(")) {
      refuse_file(source_.path(),
                  "it holds records, and ferry reads numbers; save each field as its own array");
    }
    const std::string_view given = string();
    std::string_view code = given;
    code.remove_prefix(code.find_first_of("<>|=") == 0 ? 1 : 0);
    if (code.starts_with('O')) {
      refuse_file(source_.path(),
                  "it holds pickled Python objects, which can run code; save an array of numbers");
    }
    const auto known = std::ranges::find(all_dtypes(), code, &dtype_info::npy);
    if (code.empty() || known == all_dtypes().end()) {
      refuse_file(source_.path(),
                  fmt::format("its type {} is not a bool, integer, float or complex number that "
                              "GPUs have; convert it with NumPy first",
                              quoted_excerpt(given)));
    }
    array.info.type = known->type;
    array.swapped = given.starts_with('>') && known->bytes > 1;
  }

  void read_shape(std::vector<std::ptrdiff_t>& extents) {
    expect("(");
    while (!take(")")) {
      std::ptrdiff_t extent = 0;
      const auto [end, status] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), extent);
      if (status == std::errc::result_out_of_range) {
        refuse_file(source_.path(), "an extent of its shape overflows; the file is damaged");
      }
      if (status != std::errc() || extent < 0 || extents.size() == max_stored_axes) {
        malformed(fmt::format("at most {} extents, none negative", max_stored_axes));
      }
      extents.push_back(extent);
      rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
      // Python 2 marked its long integers.
      take("L");
      separator(")");
    }
  }

  std::string_view string() {
    const char quote = take("\"") ? '"' : (expect("'"), '\'');
    const std::size_t length = rest_.find(quote);
    if (length == std::string_view::npos) {
      malformed("a closing quote");
    }
    const std::string_view contents = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return contents;
  }

  /// A comma, which is optional before `closer`.
  void separator(std::string_view closer) {
    if (!take(",") && !rest_.starts_with(closer)) {
      malformed(fmt::format("',' or '{}'", closer));
    }
  }

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool take(std::string_view token) {
    skip_space();
    const bool found = rest_.starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  void expect(std::string_view token) {
    if (!take(token)) {
      malformed(token);
    }
  }

  [[noreturn]] void malformed(std::string_view expected) const {
    refuse_file(source_.path(), fmt::format("its header is damaged: expected {} at {}", expected,
                                            quoted_excerpt(rest_.substr(0, 20))));
  }

  const input_file& source_;
  std::string_view rest_;
};

}  // namespace

file_contents read_npy(const std::shared_ptr<const input_file>& source) {
  const std::string version = source->text(std::ssize(npy_magic), 2, "the header");
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    refuse_file(source->path(), fmt::format("it has .npy version {}.{}, and ferry reads 1.0 to 3.0",
                                            static_cast<unsigned char>(version[0]) + 0,
                                            static_cast<unsigned char>(version[1]) + 0));
  }
  const std::string length_field =
      source->text(std::ssize(npy_magic) + 2, version[0] == 1 ? 2 : 4, "the header");
  std::uint32_t length = 0;
  std::memcpy(&length, length_field.data(), length_field.size());
  require_header_size(*source, length);
  const std::ptrdiff_t start = std::ssize(npy_magic) + 2 + std::ssize(length_field);

  stored_array array{.info = {}, .source = source, .offset = start + length};
  header_reader(*source, source->text(start, length, "the header")).read_into(array);
  source->require_size(
      static_cast<std::uint64_t>(array.offset) + stored_bytes(*source, array.info, "its array"),
      "its array");
  return {.arrays = {std::move(array)}, .metadata = {}, .named = false};
}

std::string npy_header(const tensor_info& info) {
  const dtype_info& facts = info_of_dtype(info.type);
  if (facts.npy.empty()) {
    throw invalid_argument(fmt::format(
        "ferry::save: .npy has no type for {}; give the array a name, and save it as safetensors",
        facts.name));
  }
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  facts.bytes == 1 ? '|' : '<', facts.npy, fmt::join(info.extents, ", "),
                  info.extents.size() == 1 ? "," : "");
  // The data starts at a multiple of 64 bytes. `max_stored_axes` keeps the length in 16 bits.
  constexpr std::size_t prefix_bytes = npy_magic.size() + 4;
  text.resize(round_up<std::size_t>(prefix_bytes + text.size() + 1, 64) - prefix_bytes, ' ');
  text.back() = '\n';
  return std::string(npy_magic) +
         std::string{1, 0, static_cast<char>(text.size() & 0xFFU),
                     static_cast<char>(text.size() >> 8U)} +
         text;
}

}  // namespace ferry::detail
