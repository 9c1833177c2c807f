#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace ferry::detail {

/// Streaming stores bypass the cache, and need a `store_fence` before another thread or a device
/// is told of them. Demoted ones are cached, and soon pushed on to the cache that all cores share.
enum class stores : unsigned char { cached, demoted, streaming };

/// Whether streaming stores differ from cached ones on this CPU.
[[nodiscard]] bool streams_stores() noexcept;

/// Whether demoted stores differ from cached ones on this CPU.
[[nodiscard]] bool demotes_stores() noexcept;

/// The cache that demoted lines go to, or 0 if the system does not say.
[[nodiscard]] std::size_t shared_cache_bytes() noexcept;

/// How far ahead to prefetch a contiguous source. The hardware's own stops at every 4 KiB.
inline constexpr std::ptrdiff_t contiguous_prefetch = 2048;

struct vector_unit {
  std::string_view name;
  /// Prefetches what lies `ahead` of each source line.
  void (*copy)(const std::byte* src, std::byte* dst, std::size_t bytes, stores kind,
               std::ptrdiff_t ahead) noexcept;
};

/// The units that this CPU has, widest first. The last is portable.
[[nodiscard]] std::span<const vector_unit> vector_units() noexcept;

void store_fence() noexcept;

}  // namespace ferry::detail
