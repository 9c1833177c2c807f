#include "bench/copy_cases.hpp"
#include "bench/data.hpp"
#include "bench/row_layout.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "system/byte_size.hpp"

#include <ferry/copy.hpp>
#include <ferry/cuda_array.hpp>
#include <ferry/rows.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>

namespace ferry::tools {
namespace {

using detail::format_byte_size;
using detail::mib;

class strided_suite {
 public:
  strided_suite(bench_run& run, std::size_t bytes)
      : run_(run),
        bytes_(std::max(bytes, mib)),
        repeat_(run.repeat(5, 2)),
        pageable_(memory_kind::pageable, 2 * bytes_),
        pinned_(memory_kind::pinned, 2 * bytes_),
        device_(memory_kind::device, 2 * bytes_) {}

  void host_rows(arena_pair& host, const std::string& memory) {
    comparison table;
    for (const bool up : {true, false}) {
      for (const std::size_t width : widths) {
        const row_layout rows{count_of(width), width, up ? 2 * width : width,
                              up ? width : 2 * width};
        const endpoints ends = endpoints_for(up, host, device_);
        const std::array cases{rows.by_cuda(ends), dense_pinned(up, rows.bytes()),
                               rows.by_ferry(ends)};
        table.add(fmt::format("{} {}", format_byte_size(width), direction_name(up)),
                  run_.measure({fmt::format("{} rows of {} B", memory, width), direction_name(up),
                                rows.bytes()},
                               cases, width < 1024 ? run_.repeat(3, 2) : repeat_));
      }
    }
    table.print(fmt::format(
        "Rows in {} memory, with a pitch of twice their width, and dense on the GPU", memory));
  }

  void pageable_rows() { host_rows(pageable_, "pageable"); }
  void pinned_rows() { host_rows(pinned_, "pinned"); }

  void device_rows() {
    comparison table;
    for (const std::size_t width : widths) {
      const row_layout rows{count_of(width), width, 2 * width, width};
      const endpoints ends{&device_.source, &device_.destination};
      const std::array cases{rows.by_cuda(ends), rows.by_ferry(ends)};
      table.add(format_byte_size(width),
                run_.measure({fmt::format("device rows of {} B", width), "device", rows.bytes()},
                             cases, 4 * repeat_));
    }
    table.print("Rows gathered within the GPU, from a pitch of twice their width");
  }

  void layouts() {
    comparison table;
    for (const bool up : {true, false}) {
      const auto add = [&](const std::string& variant, std::size_t bytes, const bench_case& ours) {
        const std::array cases{
            dense_pinned(up, bytes),
            ferry_copy_case("dense ferry", endpoints_for(up, pageable_, device_), bytes), ours};
        table.add(fmt::format("{} {}", variant, direction_name(up)),
                  run_.measure({variant, direction_name(up), bytes}, cases, 2 * repeat_));
      };
      for (const auto& [variant, width, slices] :
           {std::tuple("pitched 2D", 20000U, 1U), std::tuple("pitched 3D", 2000U, 128U)}) {
        const std::size_t pitch = detail::pitch_for(width);
        const row_layout rows{bytes_ / width / slices * slices, width, up ? width : pitch,
                              up ? pitch : width};
        add(variant, rows.bytes(), rows.by_ferry(endpoints_for(up, pageable_, device_), slices));
      }
      for (const std::size_t width : {4096U, 32768U}) {
        add(fmt::format("separate rows of {} B", width), bytes_ / width * width,
            separate_rows(up, bytes_ / width, width, false));
      }
      add("shuffled rows of 4096 B", bytes_ / 4096 * 4096,
          separate_rows(up, bytes_ / 4096, 4096, true));
      const std::size_t side = side_of_square(bytes_);
      add(fmt::format("transposed {0}x{0}", side), side * side * sizeof(float),
          transposed(up, side));
      add("CUDA array", side * side * sizeof(float), through_cuda_array(up, side));
    }
    table.print("Pageable memory and other layouts");
  }

 private:
  static constexpr std::array<std::size_t, 7> widths{4, 16, 64, 256, 1024, 4096, 65536};

  /// The number of rows to copy. It is capped because `cudaMemcpy2D` would take seconds for more.
  [[nodiscard]] std::size_t count_of(std::size_t width) const {
    return std::min(bytes_ / width, bytes_ / 16);
  }

  bench_case dense_pinned(bool up, std::size_t bytes) {
    return cuda_copy_case("dense pinned", endpoints_for(up, pinned_, device_), bytes);
  }

  bench_case transposed(bool up, std::size_t side) {
    const std::size_t bytes = side * side * sizeof(float);
    const copy_pattern pattern{bytes, bytes, [side](const std::byte* src, const std::byte* dst) {
                                 return holds_for_all(side * side, [&](std::size_t index) {
                                   const std::size_t mirrored = index % side * side + index / side;
                                   return std::memcmp(src + mirrored * sizeof(float),
                                                      dst + index * sizeof(float),
                                                      sizeof(float)) == 0;
                                 });
                               }};
    return copy_case("ferry", endpoints_for(up, pageable_, device_), pattern,
                     [side](std::byte* src, std::byte* dst) {
                       copy(matrix(src, side).transposed(), matrix(dst, side));
                     });
  }

  bench_case through_cuda_array(bool up, std::size_t side) {
    const std::size_t bytes = side * side * sizeof(float);
    const auto image = std::make_shared<cuda_array<float, 2>>(dims<2>(side, side));
    const auto write = [=](std::byte* src, std::byte* /*dst*/) { copy(matrix(src, side), *image); };
    const auto read = [=](std::byte* /*src*/, std::byte* dst) { copy(*image, matrix(dst, side)); };
    if (!up) {
      return copy_case("ferry", endpoints_for(up, pageable_, device_), copy_pattern::dense(bytes),
                       read, cache_state::cold, write);
    }
    const auto checked_at = std::make_shared<std::byte*>();
    bench_case upload = copy_case(
        "ferry", endpoints_for(up, pageable_, device_), copy_pattern::dense(bytes), write,
        cache_state::cold, [checked_at](std::byte* /*src*/, std::byte* dst) { *checked_at = dst; });
    upload.verify = [=, verify = std::move(upload.verify)] {
      read(nullptr, *checked_at);
      return verify();
    };
    return upload;
  }

  /// The samples rotate through several sets of rows, so that each set is uncached when it is used.
  bench_case separate_rows(bool up, std::size_t count, std::size_t width, bool shuffled) {
    using matrix_rows = std::vector<std::vector<std::byte>>;
    struct state {
      std::array<matrix_rows, 3> sets;
      std::size_t sample = 0;
      std::byte* on_device = nullptr;
      matrix_rows& rows() { return sets.at(sample % sets.size()); }
    };
    const auto now = std::make_shared<state>();
    const std::size_t bytes = count * width;
    for (matrix_rows& rows : now->sets) {
      const std::byte* random = pageable_.source.next(bytes);
      for (std::size_t row = 0; row < count; ++row) {
        rows.emplace_back(random + row * width, random + (row + 1) * width);
      }
      if (shuffled) {
        std::ranges::shuffle(rows, std::mt19937(1));
      }
    }
    arena* device = up ? &device_.destination : &device_.source;
    return {.name = "ferry",
            .run =
                [=] {
                  const view<std::byte, 2> dense(now->on_device, {count, width});
                  up ? copy(now->rows(), dense) : copy(dense, now->rows());
                },
            .prepare =
                [=](bool checked) {
                  ++now->sample;
                  now->on_device = device->next(bytes);
                  if (checked && up) {
                    device->poison(now->on_device, bytes);
                  } else if (checked) {
                    std::ranges::for_each(now->rows(),
                                          [](auto& row) { std::ranges::fill(row, std::byte{0}); });
                  }
                },
            .verify =
                [=] {
                  const std::byte* expected = device->read(now->on_device, bytes).data();
                  return std::ranges::all_of(now->rows(), [&](const auto& row) {
                    return std::memcmp(row.data(), std::exchange(expected, expected + width),
                                       width) == 0;
                  });
                }};
  }

  static view<float, 2> matrix(std::byte* data, std::size_t side) {
    return {reinterpret_cast<float*>(data), {side, side}};
  }

  bench_run& run_;
  std::size_t bytes_;
  int repeat_;
  arena_pair pageable_;
  arena_pair pinned_;
  arena_pair device_;
};

}  // namespace

void measure_strided(bench_run& run) {
  strided_suite all(run, run.size(256 * mib, 16 * mib));
  all.pageable_rows();
  all.pinned_rows();
  all.device_rows();
  all.layouts();
}

}  // namespace ferry::tools
