#include "bench/copy_cases.hpp"

#include "bench/baseline.hpp"
#include "bench/data.hpp"

#include <ferry/copy.hpp>

#include <algorithm>
#include <memory>
#include <utility>

namespace ferry::tools {

copy_pattern copy_pattern::dense(std::size_t bytes) {
  return {bytes, bytes, [bytes](const std::byte* src, const std::byte* dst) {
            return same_bytes(src, dst, bytes);
          }};
}

std::vector<std::size_t> sizes_up_to(std::size_t largest,
                                     std::initializer_list<std::size_t> usual) {
  std::vector<std::size_t> sizes;
  std::ranges::copy_if(usual, std::back_inserter(sizes),
                       [&](std::size_t size) { return size < largest; });
  sizes.push_back(largest);
  return sizes;
}

bench_case copy_case(std::string name, endpoints ends, const copy_pattern& pattern,
                     copy_function copy, cache_state cache, copy_function set_up) {
  struct regions {
    std::byte* src = nullptr;
    std::byte* dst = nullptr;
  };
  const auto now = std::make_shared<regions>();
  return {.name = std::move(name),
          .run = [now, copy = std::move(copy)] { copy(now->src, now->dst); },
          .prepare =
              [=, set_up = std::move(set_up)](bool checked) {
                if (cache == cache_state::cold || now->src == nullptr) {
                  *now = {ends.from->next(pattern.src_bytes), ends.to->next(pattern.dst_bytes)};
                }
                if (checked) {
                  ends.to->poison(now->dst, pattern.dst_bytes);
                }
                if (set_up) {
                  set_up(now->src, now->dst);
                }
              },
          .verify =
              [=] {
                return pattern.matches(ends.from->read(now->src, pattern.src_bytes).data(),
                                       ends.to->read(now->dst, pattern.dst_bytes).data());
              }};
}

bench_case new_memory_case(std::string name, arena& source, std::size_t bytes, copy_function copy) {
  const auto fresh = std::make_shared<std::unique_ptr<std::byte[]>>();
  return {.name = std::move(name),
          .run = [&source, fresh, copy = std::move(copy)] { copy(source.data(), fresh->get()); },
          .prepare =
              [fresh, bytes](bool /*checked*/) {
                *fresh = nullptr;
                *fresh = std::make_unique_for_overwrite<std::byte[]>(bytes);
              },
          .verify =
              [&source, fresh, bytes] {
                return same_bytes(source.read(source.data(), bytes).data(), fresh->get(), bytes);
              }};
}

bench_case cuda_copy_case(std::string name, endpoints ends, std::size_t bytes, cache_state cache) {
  const bool complete = ends.from->kind() == memory_kind::pinned ||
                        ends.to->kind() == memory_kind::pinned ||
                        ends.to->kind() == memory_kind::pageable;
  return copy_case(
      std::move(name), ends, copy_pattern::dense(bytes),
      [=](const std::byte* src, std::byte* dst) { baseline::memcpy(src, dst, bytes, !complete); },
      cache);
}

bench_case ferry_copy_case(std::string name, endpoints ends, std::size_t bytes, cache_state cache) {
  return copy_case(
      std::move(name), ends, copy_pattern::dense(bytes),
      [bytes](const std::byte* src, std::byte* dst) { copy_bytes(src, dst, bytes); }, cache);
}

}  // namespace ferry::tools
