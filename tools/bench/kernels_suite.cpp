#include "backend/backend.hpp"
#include "bench/addends.hpp"
#include "bench/matrices.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "bench/user_kernels.hpp"
#include "machine/machine.hpp"
#include "system/byte_size.hpp"

#include <ferry/add.hpp>

#include <fmt/format.h>

namespace ferry::tools {
namespace {

using detail::format_byte_size;
using detail::mib;

void measure_add(bench_run& run, std::size_t bytes) {
  addends all(detail::divide_up(bytes, sizeof(float)));
  // One thread would take many seconds over more.
  addends few(std::min<std::size_t>(all.count, mib));
  contender copy = all.adder(
      "cudaMemcpy", true, [&] { peers::memcpy(all.gpu_a.data(), all.gpu_c.data(), all.bytes()); });
  copy.verify = [&] {
    peers::memcpy(all.gpu_c.data(), all.c.get(), all.bytes());
    return holds_for_all(all.count, [&](std::size_t at) { return all.c[at] == all.a[at]; });
  };
  contender serial = few.adder("one thread", true, [&] {
    launch_add_on_one_thread(few.gpu_a.data(), few.gpu_b.data(), few.gpu_c.data(), few.count);
    peers::wait();
  });
  serial.skipped = on_host_backend() ? "needs a GPU" : "";
  const contender parallel =
      all.adder("ferry", true, [&] { add(all.gpu_a, all.gpu_b, all.gpu_c); });

  text_table rows{{"", "operand", "GB/s", "x cudaMemcpy"}};
  double copy_rate = 0;
  for (const auto& [entrant, operand_bytes, operands] :
       {std::tuple(copy, all.bytes(), 2U), std::tuple(serial, few.bytes(), 3U),
        std::tuple(parallel, all.bytes(), 3U)}) {
    const int repeat = run.repeat(entrant.name == serial.name ? 3 : 50, 3);
    const result outcome =
        run.race({"add", "device", operands * operand_bytes}, {&entrant, 1}, repeat).front();
    if (!outcome.verified) {
      rows.push_back(
          {entrant.name, "-", "-", "-", outcome.skipped.empty() ? "WRONG" : outcome.skipped});
      continue;
    }
    const double rate = outcome.figure();
    copy_rate = copy_rate == 0 ? rate : copy_rate;
    rows.push_back({entrant.name, format_byte_size(operand_bytes), format_result(outcome),
                    fmt::format("{:.2f}", rate / copy_rate)});
  }
  print_table("Adding floats on the GPU (medians, in bytes read and written)", rows);
}

/// Each tile of C reads its rows of A and its columns of B once.
double global_reads(const float_product& product, detail::tile_extents tile) {
  const auto tiles = [](std::size_t extent, std::ptrdiff_t side) {
    return detail::divide_up(extent, static_cast<std::size_t>(side));
  };
  return static_cast<double>(product.k) *
         static_cast<double>(product.m * tiles(product.n, tile.columns) +
                             product.n * tiles(product.m, tile.rows));
}

void measure_matmul(bench_run& run, matrices product) {
  std::vector<contender> cases{
      product.multiplier("cublasSgemm", true, [&] { cublas::multiply(product.on_gpu()); }),
      product.by_ferry("naive", true, {matmul_kernel::naive}),
      product.by_ferry("tiled", true, {matmul_kernel::tiled}), product.by_ferry("ferry", true)};
  cases.front().skipped = cublas::skipped();
  const float_product size = product.on_gpu();
  const int multiprocessors =
      detail::active_backend().properties(run.options().device).multiprocessors;
  const std::array<detail::tile_extents, 4> tiles{
      {{0, 0},
       {1, 1},
       {detail::simple_tile, detail::simple_tile},
       detail::tuned_float_tile(static_cast<std::ptrdiff_t>(size.m),
                                static_cast<std::ptrdiff_t>(size.n), multiprocessors)}};
  const workload work = product.work("matmul", "device");
  const std::vector<result> race = run.race(work, cases, run.repeat(5, 2));
  text_table rows{{"", "TFLOP/s", "x cuBLAS", "relative error", "tile", "global reads"}};
  for (std::size_t index = 0; index < race.size(); ++index) {
    const result& each = race[index];
    if (!each.verified) {
      rows.push_back({each.name, each.skipped.empty() ? "WRONG" : each.skipped});
      continue;
    }
    rows.push_back({each.name, format_result(each),
                    race.front().verified
                        ? fmt::format("{:.2f}", race.front().median_sample() / each.median_sample())
                        : "-",
                    fmt::format("{:.2e}", product.error_of(each.name))});
    run.note(each.name, work.variant, "relative error", product.error_of(each.name));
    if (const detail::tile_extents tile = tiles.at(index); tile.rows > 0) {
      rows.back().insert(rows.back().end(), {fmt::format("{}x{}", tile.rows, tile.columns),
                                             fmt::format("{:.2e}", global_reads(size, tile))});
      run.note(each.name, work.variant, "global reads", global_reads(size, tile));
    }
  }
  print_table(
      fmt::format("Multiplying floats on the GPU, {} (medians; reads are elements, by the tiling)",
                  product.label()),
      rows);
}

}  // namespace

void measure_kernels(bench_run& run) {
  measure_add(run, run.size(detail::gib, 16 * mib));
  if (run.options().size || on_host_backend()) {
    const std::size_t side = side_of_square(run.size(0, mib));
    measure_matmul(run, {side, side, side, true});
    return;
  }
  for (const std::size_t side : {4096U, 8192U, 4097U}) {
    measure_matmul(run, {side, side, side, true});
  }
  measure_matmul(run, {1000, 3000, 5000, true});
  measure_matmul(run, {1000, 5000, 3000, true});
}

}  // namespace ferry::tools
