#pragma once

#include <cstddef>
#include <functional>
#include <optional>

namespace ferry::detail {

/// The most threads, the caller's included, that work on one copy.
inline constexpr int max_threads = 64;

enum class backend_kind : unsigned char { cuda, host };

/// What the environment asks for. An empty variable counts as unset.
struct settings {
  std::optional<backend_kind> backend;
  std::optional<int> threads;
  std::optional<std::size_t> pinned_limit;
  bool log = false;
  /// The job's processes on this machine, as its launcher reports them.
  int local_ranks = 1;
};

using environment = std::function<const char*(const char* name)>;

/// @throws invalid_argument, naming the variable, for a bad value.
[[nodiscard]] settings read_settings(const environment& lookup);

/// This process's settings, read on first use.
[[nodiscard]] const settings& current_settings();

}  // namespace ferry::detail
