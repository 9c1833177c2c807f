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

/// All the processes of a run with `--stats` map the file that this variable names.
inline constexpr const char* tally_variable = "FERRY_INTERNAL_TALLY";

struct tally {
  struct counts {
    std::atomic<std::uint64_t> calls, bytes;
  };
  std::array<counts, outcome_names.size()> of;
};

inline constexpr const char* preload_library = "libferry-preload.so";
inline constexpr const char* engine_library = "libferry-run.so";

/// The driver has room to take a small upload without waiting for its stream, and a program may
/// count on that: it may open the stream's gate only after the call.
inline bool may_be_queued(const copy_call& call, bool up) noexcept {
  constexpr std::size_t smallest_upload_that_waits = std::size_t{16} << 20U;
  return up && call.asynchronous && call.bytes() < smallest_upload_that_waits;
}

/// A copy is plain, between pageable and device memory, and its stream is never handle 0.
struct engine_calls {
  /// Why the driver must make it, if it must. This may need the loader's lock, so it comes before
  /// the stream's turn, for which a library's constructor could be waiting.
  std::optional<outcome> (*refuse)(const copy_call& call, bool up) noexcept;
  /// Completes one that this thread has just found no reason to refuse, or says why not.
  outcome (*copy)(const copy_call& call, bool up) noexcept;
  std::uint64_t (*id_of)(CUcontext context) noexcept;
  void (*forget)(std::uint64_t destroyed) noexcept;
};

}  // namespace ferry::tools

extern "C" __attribute__((visibility("default"))) const ferry::tools::engine_calls ferry_run_engine;
