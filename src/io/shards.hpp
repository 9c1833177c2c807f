#pragma once

#include "io/contents.hpp"

#include <set>
#include <string>

namespace ferry::detail {

/// The names of the files that an index refers to, relative to its folder.
[[nodiscard]] std::set<std::string> shard_names(const input_file& index);

/// Refuses `source` if the file `name`, which it refers to, is outside its folder. Only the name is
/// judged: the file may be a link to anywhere, as in a Hugging Face cache.
void require_inside_folder(const input_file& source, const std::string& name);

/// The tensors of all the safetensors files that an index names.
[[nodiscard]] file_contents read_shards(const input_file& index);

/// Whether the name of `path` ends in `suffix`, which is in lower case, in any case.
[[nodiscard]] bool has_suffix(const std::filesystem::path& path, std::string_view suffix);

}  // namespace ferry::detail
