#pragma once

#include "bench/arena.hpp"
#include "bench/bench_run.hpp"

#include <functional>
#include <string>

namespace ferry::tools {

/// Which bytes of a source stretch go where in a destination stretch.
struct pattern {
  std::size_t src_bytes;
  std::size_t dst_bytes;
  std::function<bool(const std::byte* src, const std::byte* dst)> arrived;

  [[nodiscard]] static pattern dense(std::size_t bytes);
};

/// A source and a destination of one kind of memory.
struct arena_pair {
  arena_pair(memory_kind kind, std::size_t longest_stretch, pin_flags flags = pin_flags::none,
             cache_state cache = cache_state::cold)
      : source(kind, longest_stretch, flags, cache), sink(kind, longest_stretch, flags, cache) {}
  arena_pair(std::size_t longest_stretch, std::optional<int> node)
      : source(longest_stretch, node), sink(longest_stretch, node) {}

  arena source;
  arena sink;
};

struct endpoints {
  arena* from;
  arena* to;
};

[[nodiscard]] inline endpoints crossing(bool up, arena_pair& host, arena_pair& device) {
  return up ? endpoints{&host.source, &device.sink} : endpoints{&device.source, &host.sink};
}

[[nodiscard]] inline const char* direction_name(bool up) { return up ? "up" : "down"; }

/// Those of `usual` below `largest`, and then that.
[[nodiscard]] std::vector<std::size_t> sizes_up_to(std::size_t largest,
                                                   std::initializer_list<std::size_t> usual);

using copy_function = std::function<void(std::byte* src, std::byte* dst)>;

/// A contender that runs `copy` between stretches of two arenas, after an untimed `set_up`.
[[nodiscard]] contender mover(std::string name, endpoints ends, const pattern& moved,
                              copy_function copy, cache_state cache = cache_state::cold,
                              copy_function set_up = {});

/// A contender that runs `copy` from the start of `source` into memory fresh from `new`.
[[nodiscard]] contender into_new_memory(std::string name, arena& source, std::size_t bytes,
                                        copy_function copy);

/// `cudaMemcpy` and `ferry::copy` of dense bytes.
[[nodiscard]] contender cuda_mover(std::string name, endpoints ends, std::size_t bytes,
                                   cache_state cache = cache_state::cold);
[[nodiscard]] contender ferry_mover(std::string name, endpoints ends, std::size_t bytes,
                                    cache_state cache = cache_state::cold);

}  // namespace ferry::tools
