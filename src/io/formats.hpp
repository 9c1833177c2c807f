#pragma once

#include "io/contents.hpp"

namespace ferry::detail {

enum class file_format : unsigned char { npy, safetensors, shard_index };

/// @throws file_error, saying what the file seems to be, if it is none of them.
[[nodiscard]] file_format recognise(const input_file& source);

/// Reads and checks every header of what `ferry::open` takes. In a folder, `variant` chooses among
/// sets of weights, such as "fp16".
[[nodiscard]] file_contents read_contents(const std::filesystem::path& path,
                                          std::string_view variant = {});

}  // namespace ferry::detail
