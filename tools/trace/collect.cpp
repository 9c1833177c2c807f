#include "trace/collect.hpp"

#include "results/json_io.hpp"
#include "system/atomic_file.hpp"
#include "trace/symbols.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <memory>
#include <set>

namespace ferry::tools {
namespace {

namespace fs = std::filesystem;
using event = recording::event;

template <class Enum>
const char* name_in(const auto& names, Enum value) {
  return names.at(static_cast<std::size_t>(value));
}

class timeline {
 public:
  /// Times count from `origin`, since a double has too few digits for nanoseconds since 1970.
  timeline(const std::string& path, std::uint64_t origin) : file_(path), origin_(origin) {
    write("{\"traceEvents\":[\n");
  }

  void add(const recording& process, const std::vector<std::string>& sites) {
    std::string text;
    name_track(text, "process_name", process.process, 0, string_of(process.program));
    std::vector<std::string> quoted_sites;
    std::ranges::transform(sites, std::back_inserter(quoted_sites), json_string);
    std::set<std::uint32_t> streams;
    for (const event& each : process.events) {
      const bool on_gpu = each.is == event::kind::gpu_copy;
      // Streams are shown as threads, with numbers beyond those of any real thread.
      const std::uint32_t track = on_gpu ? (1U << 30U) + each.track : each.track;
      if (on_gpu && streams.insert(each.track).second) {
        name_track(text, "thread_name", process.process, track,
                   fmt::format("GPU stream {}", each.track));
      }
      const recording::group_key& key = process.groups.items.at(each.group).key;
      text += fmt::format(
          R"(,{{"ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"name":"{}","args":{{"bytes":{}{}}}}})"
          "\n",
          process.process, track,
          static_cast<double>(each.begin - std::min(each.begin, origin_)) / 1e3,
          static_cast<double>(each.end - each.begin) / 1e3, name_of(each, key), each.bytes,
          on_gpu ? "" : ",\"site\":" + quoted_sites.at(key.site));
    }
    write(std::string_view(text).substr(std::exchange(empty_, false) ? 1 : 0));
  }

  void commit() {
    write("]}\n");
    file_.commit();
  }

 private:
  static std::string name_of(const event& each, const recording::group_key& key) {
    if (each.is == event::kind::release) {
      return key.kind == recording::call::pin ? "unpin" : "free";
    }
    if (each.is == event::kind::gpu_copy) {
      return fmt::format("copy {}", name_in(direction_names, each.way));
    }
    return key.kind != recording::call::copy
               ? name_in(call_names, key.kind)
               : fmt::format("copy {}, {}", name_in(direction_names, key.way),
                             name_in(memory_names, key.host_memory));
  }

  static void name_track(std::string& text, const char* what, std::int64_t process,
                         std::uint32_t track, const std::string& name) {
    text += fmt::format(R"(,{{"ph":"M","pid":{},"tid":{},"name":"{}","args":{{"name":{}}}}})"
                        "\n",
                        process, track, what, json_string(name));
  }

  void write(std::string_view text) { file_.append(std::as_bytes(std::span(text))); }

  detail::atomic_file file_;
  std::uint64_t origin_;
  bool empty_ = true;
};

call_group describe(const recording::group& totals, const std::string& site) {
  const recording::group_key& key = totals.key;
  call_group calls{.site = site,
                   .call = name_in(call_names, key.kind),
                   .direction = name_in(direction_names, key.way),
                   .memory = name_in(memory_names, key.host_memory),
                   .asynchronous = key.asynchronous,
                   .untouched = key.untouched,
                   .row_bytes = key.row_class == 0 ? 0 : std::size_t{1} << (key.row_class - 1U),
                   .count = totals.count,
                   .bytes = totals.bytes,
                   .seconds = static_cast<double>(totals.nanoseconds) / 1e9,
                   .repeats = totals.repeats,
                   .unused_bytes = totals.unused_bytes};
  if (totals.gpu_count > 0) {
    // CUPTI may drop some of the GPU's records, so the total is estimated from those that arrived.
    const double per_record =
        static_cast<double>(totals.gpu_nanoseconds) / 1e9 / static_cast<double>(totals.gpu_count);
    calls.gpu_seconds = per_record * static_cast<double>(std::max(totals.count, totals.gpu_count));
  }
  return calls;
}

void add_problem(traced_run& run, const std::string& problem) {
  if (run.problem.value_or("").find(problem) == std::string::npos) {
    run.problem = run.problem ? *run.problem + " " + problem : problem;
  }
}

/// Calls `visit` with each recording that is whole, and returns how many are not.
template <class Visit>
int for_each_recording(const fs::path& folder, Visit&& visit) {
  const auto process = std::make_unique_for_overwrite<recording>();
  int cut_short = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (std::ifstream(entry.path())
            .read(reinterpret_cast<char*>(process.get()), sizeof(recording))) {
      visit(*process);
    } else {
      ++cut_short;
    }
  }
  return cut_short;
}

std::uint64_t first_timestamp(const fs::path& folder) {
  std::uint64_t first = std::numeric_limits<std::uint64_t>::max();
  for_each_recording(folder, [&](const recording& process) {
    for (const event& each : process.events) {
      first = std::min(first, each.begin);
    }
  });
  return first;
}

}  // namespace

void collect(const fs::path& folder, const std::optional<std::string>& timeline_path,
             traced_run& run) {
  std::optional<timeline> events;
  if (timeline_path) {
    events.emplace(*timeline_path, first_timestamp(folder));
  }
  site_names names;
  const int cut_short = for_each_recording(folder, [&](const recording& process) {
    ++run.processes;
    if (const std::string problem = string_of(process.problem); !problem.empty()) {
      add_problem(run, fmt::format("{} was not traced: {}.", string_of(process.program), problem));
    }
    if (process.dropped_calls > 0) {
      add_problem(run, "Some calls came from too many places to be counted.");
    }
    std::vector<std::string> sites = names.of(process);
    // A process that is still running may have added some since its sites were read.
    sites.resize(process.sites.items.size(), "an unknown place");
    for (const recording::group& each : process.groups) {
      if (each.count > 0) {
        run.calls.push_back(describe(each, sites.at(each.key.site)));
      }
    }
    if (events) {
      events->add(process, sites);
    }
    if (events && process.dropped_events > 0) {
      add_problem(
          run,
          fmt::format("The timeline has only a process's first {} events; the findings count all.",
                      process.events.items.size()));
    }
  });
  if (cut_short > 0) {
    add_problem(run, "A process had no room for its recording; set TMPDIR to a larger disk.");
  }
  if (events) {
    events->commit();
  }
}

}  // namespace ferry::tools
