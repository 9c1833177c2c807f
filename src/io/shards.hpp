#pragma once

#include "io/contents.hpp"

namespace ferry::detail {

/// The index file in a folder, or else its only safetensors file.
[[nodiscard]] std::filesystem::path model_in(const std::filesystem::path& folder,
                                             std::string_view variant);

/// The tensors of all the safetensors files that an index names.
[[nodiscard]] file_contents read_shards(const input_file& index);

/// Whether the name of `path` ends in `suffix`, which is in lower case, in any case.
[[nodiscard]] bool has_suffix(const std::filesystem::path& path, std::string_view suffix);

}  // namespace ferry::detail
