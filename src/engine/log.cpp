#include "engine/log.hpp"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdio>

namespace ferry::detail {

std::string name_of(const place& memory) {
  switch (memory.kind) {
    case memory_kind::pinned: return "pinned";
    case memory_kind::device: return fmt::format("device {}", memory.device);
    case memory_kind::managed: return "managed";
    case memory_kind::pageable: break;
  }
  return "pageable";
}

void log_route(std::string_view how, std::string_view src, std::string_view dst,
               piece_range pieces) {
  std::ptrdiff_t bytes = 0;
  std::ptrdiff_t runs = 0;
  for (const piece part : pieces) {
    bytes += part.bytes;
    runs += part.strided == nullptr ? 1 : part.strided->runs();
  }
  const std::string line =
      fmt::format("ferry: {} bytes{}, {} -> {}: {}\n", bytes,
                  runs == 1 ? "" : fmt::format(" in {} runs", runs), src, dst, how);
  // Not fmt::print, which would fail the copy if stderr were closed.
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

profiler_range::profiler_range(std::string_view how) { nvtxRangePushA(std::string(how).c_str()); }

profiler_range::~profiler_range() { nvtxRangePop(); }

}  // namespace ferry::detail
