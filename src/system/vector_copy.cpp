#include "system/vector_copy.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace ferry::detail {
namespace {

void copy_portable(const std::byte* src, std::byte* dst, std::size_t bytes, stores /*kind*/,
                   std::ptrdiff_t /*ahead*/) noexcept {
  std::memcpy(dst, src, bytes);
}

#ifdef __x86_64__

constexpr std::size_t line = 64;

using line_copier = void(const std::byte* src, std::byte* dst, std::size_t bytes,
                         std::ptrdiff_t ahead) noexcept;

/// Demotes the line that was stored some while ago. It is a hint, so any address and any CPU will
/// do.
template <stores Kind>
[[gnu::always_inline]] inline void demote_behind(
    [[maybe_unused]] const std::byte* stored) noexcept {
  if constexpr (Kind == stores::demoted) {
    asm volatile("cldemote -2048(%0)" : : "r"(stored));
  }
}

template <stores Kind>
[[gnu::target("avx512f")]] void lines_avx512(const std::byte* src, std::byte* dst,
                                             std::size_t bytes, std::ptrdiff_t ahead) noexcept {
  for (std::size_t at = 0; at < bytes; at += line) {
    __builtin_prefetch(src + at + ahead, 0, 2);
    const __m512i value = _mm512_loadu_si512(src + at);
    if constexpr (Kind == stores::streaming) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(dst + at), value);
    } else {
      __builtin_prefetch(dst + at + contiguous_prefetch, 1, 2);
      _mm512_store_si512(dst + at, value);
      demote_behind<Kind>(dst + at);
    }
  }
}

template <stores Kind>
[[gnu::target("avx2")]] void lines_avx2(const std::byte* src, std::byte* dst, std::size_t bytes,
                                        std::ptrdiff_t ahead) noexcept {
  for (std::size_t at = 0; at < bytes; at += line) {
    __builtin_prefetch(src + at + ahead, 0, 2);
    const auto* from = reinterpret_cast<const __m256i*>(src + at);
    auto* to = reinterpret_cast<__m256i*>(dst + at);
    const __m256i low = _mm256_loadu_si256(from);
    const __m256i high = _mm256_loadu_si256(from + 1);
    if constexpr (Kind == stores::streaming) {
      _mm256_stream_si256(to, low);
      _mm256_stream_si256(to + 1, high);
    } else {
      __builtin_prefetch(dst + at + contiguous_prefetch, 1, 2);
      _mm256_store_si256(to, low);
      _mm256_store_si256(to + 1, high);
      demote_behind<Kind>(dst + at);
    }
  }
}

/// Whole destination lines by vectors, and the ends by `memcpy`.
template <line_copier Cached, line_copier Demoted, line_copier Streaming>
void copy_by_lines(const std::byte* src, std::byte* dst, std::size_t bytes, stores kind,
                   std::ptrdiff_t ahead) noexcept {
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(dst) % line;
  if (bytes < head + line) {
    std::memcpy(dst, src, bytes);
    return;
  }
  const std::size_t body = (bytes - head) / line * line;
  if (head != 0) {
    std::memcpy(dst, src, head);
  }
  line_copier* const keeping = kind == stores::demoted ? Demoted : Cached;
  (kind == stores::streaming ? Streaming : keeping)(src + head, dst + head, body, ahead);
  if (const std::size_t done = head + body; done != bytes) {
    std::memcpy(dst + done, src + done, bytes - done);
  }
}

#endif

}  // namespace

std::span<const vector_unit> vector_units() noexcept {
#ifdef __x86_64__
  static constexpr std::array units{
      vector_unit{"AVX-512",
                  copy_by_lines<lines_avx512<stores::cached>, lines_avx512<stores::demoted>,
                                lines_avx512<stores::streaming>>},
      vector_unit{"AVX2", copy_by_lines<lines_avx2<stores::cached>, lines_avx2<stores::demoted>,
                                        lines_avx2<stores::streaming>>},
      vector_unit{"portable", copy_portable}};
  static const std::size_t missing = [] {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2")) {
      return 2U;
    }
    return __builtin_cpu_supports("avx512f") ? 0U : 1U;
  }();
  return std::span(units).subspan(missing);
#else
  static constexpr std::array units{vector_unit{"portable", copy_portable}};
  return units;
#endif
}

bool streams_stores() noexcept { return vector_units().front().copy != copy_portable; }

bool demotes_stores() noexcept {
#ifdef __x86_64__
  // Asked once, since CPUID traps in a virtual machine.
  static const bool demotes = [] {
    std::array<unsigned, 4> registers{};
    auto& [eax, ebx, ecx, edx] = registers;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_CLDEMOTE) != 0;
  }();
  return demotes;
#else
  return false;
#endif
}

std::size_t shared_cache_bytes() noexcept {
  return static_cast<std::size_t>(std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L));
}

void store_fence() noexcept {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace ferry::detail
