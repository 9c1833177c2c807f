#include "io/shards.hpp"

#include "io/formats.hpp"
#include "io/json_walk.hpp"
#include "io/safetensors.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

/// From each tensor's name to its shard's.
using weight_map = std::map<std::string, std::string>;

weight_map read_weight_map(const input_file& index) {
  require_header_size(index, static_cast<std::uint64_t>(index.size()));
  weight_map shards;
  walk_json(index, index.text(0, index.size(), "it"), [&](auto keys, const json_value& value) {
    if (keys.size() == 2 && keys[0] == "weight_map" &&
        (value.is != json_value::kind::text || !shards.emplace(keys[1], value.text).second)) {
      refuse_file(index.path(), fmt::format("its weight_map must give {} one file name",
                                            quoted_excerpt(keys[1])));
    }
  });
  if (shards.empty()) {
    refuse_file(index.path(),
                "it is JSON, but has no weight_map; name a model's .safetensors.index.json");
  }
  return shards;
}

/// Only the name is judged. The file may be a link to anywhere, as in a Hugging Face cache.
void require_inside_folder(const input_file& index, const std::string& name) {
  const fs::path shard = name;
  if (name.empty() || name.find('\0') != std::string::npos || shard.is_absolute() ||
      std::ranges::find(shard, "..") != shard.end()) {
    refuse_file(index.path(),
                fmt::format("it names the shard {}, which is outside its folder; move the shard "
                            "beside the index",
                            quoted_excerpt(name)));
  }
}

file_contents read_shard(const input_file& index, const std::string& name) {
  const fs::path path = index.path().parent_path() / name;
  if (std::error_code ignored; fs::status(path, ignored).type() == fs::file_type::not_found) {
    throw file_error(std::make_error_code(std::errc::no_such_file_or_directory),
                     fmt::format("ferry: cannot read '{}': its shard {} is missing; download it",
                                 index.path().string(), quoted_excerpt(name)));
  }
  const auto shard = std::make_shared<const input_file>(path);
  if (recognise(*shard) != file_format::safetensors) {
    refuse_file(path, "a model's shard must be a safetensors file, and this is not");
  }
  return read_safetensors(shard);
}

}  // namespace

bool has_suffix(const fs::path& path, std::string_view suffix) {
  std::string name = path.filename();
  std::ranges::transform(name, name.begin(),
                         [](unsigned char each) { return static_cast<char>(std::tolower(each)); });
  return name.ends_with(suffix);
}

fs::path model_in(const fs::path& folder, std::string_view variant) {
  const std::string infix = variant.empty() ? "" : fmt::format(".{}", variant);
  std::set<fs::path> indexes;
  std::set<fs::path> files;
  std::error_code failure;
  for (const fs::directory_entry& each : fs::directory_iterator(folder, failure)) {
    // macOS leaves a hidden twin of each file on foreign disks.
    if (each.path().filename().string().starts_with('.')) {
      continue;
    }
    if (has_suffix(each, ".safetensors.index" + infix + ".json")) {
      indexes.insert(each);
    } else if (has_suffix(each, infix + ".safetensors")) {
      files.insert(each);
    }
  }
  if (failure) {
    throw file_error(
        failure, fmt::format("ferry: cannot read '{}': {}", folder.string(), failure.message()));
  }
  const std::set<fs::path>& found = indexes.empty() ? files : indexes;
  if (found.empty()) {
    refuse_file(folder, "this folder has no .safetensors or .safetensors.index.json file");
  }
  const std::string first = found.begin()->filename();
  if (found.size() > 1) {
    refuse_file(
        folder,
        fmt::format("this folder has {} {}, such as '{}'; name the one to read", found.size(),
                    indexes.empty() ? "safetensors files and no index" : "indexes", first));
  }
  // Shards are named as model-00001-of-00003.safetensors is.
  if (indexes.empty() && first.find("-of-0") != std::string::npos &&
      first.find("-of-00001.") == std::string::npos) {
    refuse_file(folder, fmt::format("'{}' is one shard of a model whose index and other shards are "
                                    "missing; download them",
                                    first));
  }
  return *found.begin();
}

file_contents read_shards(const input_file& index) {
  const weight_map shard_of = read_weight_map(index);
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : shard_of) {
    if (shards.insert(shard).second) {
      require_inside_folder(index, shard);
    }
  }
  file_contents model;
  std::set<std::string> found;
  for (const std::string& shard : shards) {
    file_contents part = read_shard(index, shard);
    model.metadata.merge(part.metadata);
    for (stored_array& each : part.arrays) {
      if (const auto listed = shard_of.find(each.info.name);
          listed != shard_of.end() && listed->second != shard) {
        continue;
      }
      if (!found.insert(each.info.name).second) {
        refuse_file(index.path(),
                    fmt::format("two shards hold {}, and it does not say which counts",
                                quoted_excerpt(each.info.name)));
      }
      model.arrays.push_back(std::move(each));
    }
  }
  for (const auto& [tensor, shard] : shard_of) {
    if (!found.contains(tensor)) {
      refuse_file(index.path(),
                  fmt::format("its shard {} lacks tensor {}; they are from different models",
                              quoted_excerpt(shard), quoted_excerpt(tensor)));
    }
  }
  return model;
}

}  // namespace ferry::detail
