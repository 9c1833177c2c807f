#pragma once

#include "driver/copy_call.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

// What the three parts of `ferry run` share: the command, the small library that it preloads, and
// the engine, which that library loads at the first copy worth speeding up.
namespace ferry::tools {

enum class outcome : unsigned char {
  accelerated_up,
  accelerated_down,
  small,
  pinned,
  same_side,
  managed,
  unusual,
  captured,
  busy_stream,
  other_call,
  other_context,
  many_contexts,
  one_cpu,
  shared_page_tables,
  failed,
  no_engine,
};

inline constexpr std::array outcome_names{
    "accelerated: host to device",
    "accelerated: device to host",
    "passed on: under 1 MiB up, or 2 MiB down",
    "passed on: pinned already",
    "passed on: does not cross the link",
    "passed on: managed memory",
    "passed on: a CUDA array, a volume, or arguments in doubt",
    "passed on: a stream is being captured",
    "passed on: the driver may queue it without waiting",
    "passed on: another thread's call is under way",
    "passed on: a green context, or not the current one",
    "passed on: four other contexts on this GPU are served already",
    "passed on: one CPU cannot beat the driver",
    "passed on: this GPU copies pageable memory at full speed",
    "passed on: an error, which is the driver's to report",
    "passed on: the engine cannot start, or the process has forked or is exiting",
};

/// With `--stats`, this environment variable names a file that holds one `run_stats`. Every process
/// of the run maps the file and counts its copies there.
inline constexpr const char* stats_variable = "FERRY_INTERNAL_STATS";

struct run_stats {
  struct counts {
    std::atomic<std::uint64_t> calls, bytes;
  };
  std::array<counts, outcome_names.size()> of;
};

inline constexpr const char* preload_library = "libferry-preload.so";
inline constexpr const char* engine_library = "libferry-run.so";

/// Whether the driver might buffer this upload and return without waiting for its stream. A program
/// may rely on that, by unblocking the stream only after the call, so ferry must not wait either.
inline bool may_be_queued(const copy_call& call, bool up) noexcept {
  constexpr std::size_t smallest_upload_that_waits = std::size_t{16} << 20U;
  return up && call.asynchronous && call.bytes() < smallest_upload_that_waits;
}

/// The engine's entry points. They take only `plain` copies between pageable and device memory,
/// whose stream is explicit and not handle 0.
struct engine_calls {
  /// Returns the reason why the driver must make the copy, if there is one. This may need the
  /// dynamic loader's lock, so call it before taking the stream lock, for which a library's
  /// constructor could be waiting.
  std::optional<outcome> (*refuse)(const copy_call& call, bool up) noexcept;
  /// Makes a copy that `refuse` has just accepted on this thread, or returns why it did not.
  outcome (*copy)(const copy_call& call, bool up) noexcept;
  std::uint64_t (*id_of)(CUcontext context) noexcept;
  void (*forget)(std::uint64_t destroyed) noexcept;
};

}  // namespace ferry::tools

extern "C" __attribute__((visibility("default"))) const ferry::tools::engine_calls ferry_run_engine;
