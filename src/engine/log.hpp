#pragma once

#include "plan/piece_range.hpp"
#include "plan/route.hpp"
#include "system/settings.hpp"

#include <string>
#include <string_view>

namespace ferry::detail {

[[nodiscard]] inline bool logging() { return current_settings().log; }

[[nodiscard]] std::string name_of(const place& memory);

/// Prints the route that some pieces take. Call it only when `logging()`.
void log_route(std::string_view how, std::string_view src, std::string_view dst,
               piece_range pieces);

/// Shows a route on a profiler's timeline, while it lives.
class profiler_range {
 public:
  explicit profiler_range(std::string_view how);
  profiler_range(const profiler_range&) = delete;
  profiler_range& operator=(const profiler_range&) = delete;
  ~profiler_range();
};

}  // namespace ferry::detail
