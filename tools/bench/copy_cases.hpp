#pragma once

#include "bench/arena.hpp"
#include "bench/bench_run.hpp"

#include <functional>
#include <string>

namespace ferry::tools {

/// The sizes of a copy's source and destination regions, and a check that the right bytes arrived.
struct copy_pattern {
  std::size_t src_bytes;
  std::size_t dst_bytes;
  std::function<bool(const std::byte* src, const std::byte* dst)> matches;

  [[nodiscard]] static copy_pattern dense(std::size_t bytes);
};

/// A source and a destination of one kind of memory.
struct arena_pair {
  arena_pair(memory_kind kind, std::size_t largest_region, pin_flags flags = pin_flags::none,
             cache_state cache = cache_state::cold)
      : source(kind, largest_region, flags, cache),
        destination(kind, largest_region, flags, cache) {}
  arena_pair(std::size_t largest_region, std::optional<int> node)
      : source(largest_region, node), destination(largest_region, node) {}

  arena source;
  arena destination;
};

struct endpoints {
  arena* from;
  arena* to;
};

[[nodiscard]] inline endpoints endpoints_for(bool up, arena_pair& host, arena_pair& device) {
  return up ? endpoints{&host.source, &device.destination}
            : endpoints{&device.source, &host.destination};
}

[[nodiscard]] inline const char* direction_name(bool up) { return up ? "up" : "down"; }

/// Returns the sizes in `usual` that are below `largest`, followed by `largest`.
[[nodiscard]] std::vector<std::size_t> sizes_up_to(std::size_t largest,
                                                   std::initializer_list<std::size_t> usual);

using copy_function = std::function<void(std::byte* src, std::byte* dst)>;

/// Makes a case that times `copy` between regions of two arenas, after an untimed `set_up`.
[[nodiscard]] bench_case copy_case(std::string name, endpoints ends, const copy_pattern& pattern,
                                   copy_function copy, cache_state cache = cache_state::cold,
                                   copy_function set_up = {});

/// Makes a case that times `copy` from the start of `source` into untouched memory from `new`.
[[nodiscard]] bench_case new_memory_case(std::string name, arena& source, std::size_t bytes,
                                         copy_function copy);

/// These make cases that copy contiguous bytes, with `cudaMemcpy` and with `ferry::copy`.
[[nodiscard]] bench_case cuda_copy_case(std::string name, endpoints ends, std::size_t bytes,
                                        cache_state cache = cache_state::cold);
[[nodiscard]] bench_case ferry_copy_case(std::string name, endpoints ends, std::size_t bytes,
                                         cache_state cache = cache_state::cold);

}  // namespace ferry::tools
