// Built with --default-stream per-thread, to test that ferry follows the setting of its caller.
#include "support/support.hpp"

#include <ferry/ferry.hpp>

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

namespace ferry::test {
namespace {

class Kernel : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_GPU(); }
};

TEST(PerThread, StreamZeroIsTheThreadsOwn) {
  EXPECT_EQ(stream_ref(nullptr).get(), cudaStreamPerThread);
  std::vector<int> values(1);
  device_array<int> gpu(1);
  later_on_stream(cudaStreamPerThread, [&] { values[0] = 5; });
  copy(values, gpu);
  EXPECT_EQ(peek_values(gpu.data(), 1), std::vector{5});
}

__global__ void number_cells(view<int, 3, device_space> volume) {
  const auto slice = volume.select(0, blockIdx.x).transposed();
  to_mdspan(slice)(threadIdx.x, threadIdx.y) = 100 * blockIdx.x + 10 * threadIdx.y;
  volume(blockIdx.x, threadIdx.y, threadIdx.x) += threadIdx.x;
}

TEST_F(Kernel, IndexesAndSlicesAPitchedView) {
  pitched_array<int, 3> volume(2, 2, 3);
  number_cells<<<2, dim3(3, 2)>>>(volume.view());
  std::vector<int> cells(12);
  copy(volume, cells);
  EXPECT_EQ(cells, (std::vector{0, 1, 2, 10, 11, 12, 100, 101, 102, 110, 111, 112}));
}

__global__ void double_each(int* values) { values[threadIdx.x] *= 2; }

TEST_F(Kernel, WorksOnMappedMemoryInPlace) {
  pinned_array<int> mapped(2, pin_flags::mapped);
  std::vector<int> own{3, 4};
  const registration registered(own, pin_flags::mapped);
  mapped[0] = 1;
  mapped[1] = 2;
  double_each<<<1, 2>>>(mapped.device_data());
  double_each<<<1, 2>>>(static_cast<int*>(registered.device_data()));
  check(cudaDeviceSynchronize());
  EXPECT_EQ(mapped[1], 4);
  EXPECT_EQ(own, (std::vector{6, 8}));
}

__global__ void write_late(int* value) {
  for (const long long start = clock64(); clock64() - start < 50'000'000;) {
  }
  *value = 1;
}

TEST_F(Kernel, StillRunningNeverTouchesANewArray) {
  const stream other;
  pinned_array<int> first(1, pin_flags::mapped);
  write_late<<<1, 1, 0, other>>>(first.device_data());
  first = {};
  pinned_array<int> second(1, pin_flags::mapped);
  second[0] = 2;
  other.synchronize();
  EXPECT_EQ(second[0], 2);
}

__constant__ float weights[2][3];
__device__ int counter;

__global__ void read_symbols(float* out) { *out = weights[1][2] + static_cast<float>(counter); }

TEST_F(Kernel, SymbolsAreSourcesAndDestinations) {
  const std::vector<float> values{1, 2, 3, 4, 5, 6};
  copy(values, symbol(weights));
  fill(symbol(counter), 10);
  device_array<float> out(1);
  read_symbols<<<1, 1>>>(out.data());
  std::vector<float> column(2);
  copy(symbol(weights).select(1, 1), column);
  EXPECT_EQ(column, (std::vector<float>{2, 5}));
  EXPECT_EQ(peek_values(out.data(), 1), std::vector<float>{16});
  EXPECT_TRUE(refuses([] { copy(std::vector<float>(7), symbol(weights)); }, {"(7)", "(2, 3)"}));
  int ordinary = 0;
  EXPECT_TRUE(refuses([&] { static_cast<void>(symbol(ordinary)); }, {"not a device variable"}));
}

TEST_F(Kernel, ThrustVectorsWorkAsTheyAre) {
  const thrust::host_vector<int> host(std::vector{1, 2, 3});
  thrust::device_vector<int> gpu(3);
  thrust::host_vector<int> back(3);
  ferry::copy(host, gpu);
  EXPECT_EQ(static_cast<int>(gpu[2]), 3);
  ferry::copy(std::as_const(gpu), back);
  EXPECT_EQ(back, host);
}

}  // namespace
}  // namespace ferry::test
