#pragma once

#include "bench/bench_run.hpp"

#include <array>
#include <span>
#include <string_view>

namespace ferry::tools {

void measure_copy(bench_run& run);
void measure_sweep(bench_run& run);
void measure_strided(bench_run& run);
void measure_batch(bench_run& run);
void measure_alloc(bench_run& run);
void measure_kernels(bench_run& run);
void measure_overlap(bench_run& run);
void measure_file(bench_run& run);

struct suite {
  std::string_view name;
  std::string_view summary;
  void (*measure)(bench_run&);
};

[[nodiscard]] inline std::span<const suite> all_suites() {
  static constexpr std::array suites{
      suite{"copy", "128 MiB, 100 times, each way, from every kind of host memory", measure_copy},
      suite{"sweep", "4 KiB to 1 GiB: cold, hot, after idleness and into untouched pages",
            measure_sweep},
      suite{"strided", "rows of many widths, pitched arrays, row tables and transposes",
            measure_strided},
      suite{"batch", "10,000 scattered pieces in one call", measure_batch},
      suite{"alloc", "pinned allocation, and fill", measure_alloc},
      suite{"kernels", "add, and the three matmuls beside cuBLAS, on the GPU", measure_kernels},
      suite{"overlap", "jobs on host data: serial, with hand-written streams, and with ferry",
            measure_overlap},
      suite{"file", "2 GiB from the page cache and the disk, and to the disk", measure_file},
  };
  return suites;
}

}  // namespace ferry::tools
