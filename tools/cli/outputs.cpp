#include "cli/outputs.hpp"

#include "cli/job.hpp"
#include "machine/machine.hpp"
#include "results/csv.hpp"
#include "results/json_io.hpp"
#include "results/text_file.hpp"
#include "system/atomic_file.hpp"
#include "system/settings.hpp"

#include <fmt/format.h>

#include <array>
#include <vector>

namespace ferry::tools {
namespace {

namespace fs = std::filesystem;

/// Returns whether the text had the field.
bool fill_in(std::string& text, std::string_view field, const std::string& value) {
  const bool had = text.find(field) != std::string::npos;
  for (std::size_t at = 0; (at = text.find(field, at)) != std::string::npos; at += value.size()) {
    text.replace(at, field.size(), value);
  }
  return had;
}

bool same_file(const fs::path& one, const fs::path& other) {
  std::error_code failure;
  if (fs::exists(one, failure)) {
    return fs::is_regular_file(one, failure) && fs::equivalent(one, other, failure);
  }
  return fs::weakly_canonical(fs::absolute(one, failure), failure) ==
         fs::weakly_canonical(fs::absolute(other, failure), failure);
}

}  // namespace

void require_outputs(std::span<const optional_path> paths, std::span<const std::string> inputs) {
  std::vector<std::string> taken(inputs.begin(), inputs.end());
  for (const optional_path& given : paths) {
    if (!given) {
      continue;
    }
    const std::string& path = *given;
    if (path.starts_with('-')) {
      throw usage_error(fmt::format(
          "ferry: '{0}' looks like an option, not a file; write './{0}', or /dev/stdout", path));
    }
    detail::atomic_file::require_writable(path);
    for (const std::string& other : taken) {
      if (same_file(path, other)) {
        throw usage_error(fmt::format(
            "ferry: '{}' is also an input or another output; write to another file", path));
      }
    }
    taken.push_back(path);
  }
}

optional_path path_of_this_rank(const optional_path& pattern) {
  if (!pattern) {
    return std::nullopt;
  }
  const job_place place = place_in_job().value_or(job_place{0, 1, 0});
  std::string path = *pattern;
  const bool by_rank = fill_in(path, "{rank}", std::to_string(place.rank));
  const bool by_host = fill_in(path, "{host}", host_name());
  if (path.find('}', path.find('{')) != std::string::npos) {
    throw usage_error(fmt::format(
        "ferry: '{}' has a field that ferry lacks; only {{host}} and {{rank}} are filled in",
        *pattern));
  }
  if (place.ranks > 1 && !by_rank && (!by_host || detail::current_settings().local_ranks > 1)) {
    throw usage_error(fmt::format(
        "ferry: several of the {} ranks would write '{}'; put {{rank}} in the name, as in "
        "'out/{{host}}-{{rank}}.json'",
        place.ranks, path));
  }
  return path;
}

output_paths prepare_outputs(const output_paths& patterns) {
  output_paths paths{path_of_this_rank(patterns.json), path_of_this_rank(patterns.csv)};
  require_outputs(std::array{paths.json, paths.csv});
  return paths;
}

void write_outputs(const output_paths& paths, result_file results) {
  if (const std::optional<job_place> place = place_in_job()) {
    results.machine.rank = place->rank;
  }
  if (paths.json) {
    write_text(*paths.json, to_json(results));
  }
  if (paths.csv) {
    write_text(*paths.csv, to_csv({&results, 1}));
  }
}

}  // namespace ferry::tools
