// The linker's --wrap sends two of the library's calls here, so that the real pool's setup can
// fail.
#include "backend/cuda/ordered_pool.hpp"

#include "support/support.hpp"

#include <ferry/array.hpp>
#include <ferry/pool.hpp>

#include <optional>

namespace {

thread_local std::optional<cudaMemPoolAttr> refused;
thread_local int pools_destroyed = 0;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {
decltype(cudaMemPoolSetAttribute) __real_cudaMemPoolSetAttribute;
decltype(cudaMemPoolDestroy) __real_cudaMemPoolDestroy;

cudaError_t __wrap_cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  // The runtime itself refuses to set a counter that is only for reading.
  return __real_cudaMemPoolSetAttribute(
      pool, which == refused ? cudaMemPoolAttrUsedMemCurrent : which, value);
}

cudaError_t __wrap_cudaMemPoolDestroy(cudaMemPool_t pool) {
  const cudaError_t status = __real_cudaMemPoolDestroy(pool);
  pools_destroyed += status == cudaSuccess ? 1 : 0;
  return status;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace ferry::test {
namespace {

TEST(OrderedPool, IsDestroyedWhenASettingIsRefused) {
  REQUIRE_GPU();
  for (const cudaMemPoolAttr setting :
       {cudaMemPoolAttrReleaseThreshold, cudaMemPoolReuseAllowInternalDependencies}) {
    refused = setting;
    pools_destroyed = 0;
    EXPECT_TRUE(refuses<cuda_error>([] { static_cast<void>(detail::create_ordered_pool(0)); },
                                    {"cudaMemPoolSetAttribute"}));
    refused.reset();
    EXPECT_EQ(pools_destroyed, 1);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }
  EXPECT_EQ(cudaMemPoolDestroy(detail::create_ordered_pool(0)), cudaSuccess);
}

TEST(OrderedPool, KeepsAReleasedBlockBesideLargeArraysAndNoMoreOnceTheyAreGone) {
  REQUIRE_GPU();
  using detail::gib;
  trim();
  const stream queue;
  {
    const device_array<std::byte> large(3 * gib, queue);
    static_cast<void>(device_array<std::byte>(gib / 2, queue));
    queue.synchronize();
    EXPECT_GE(stats().device_cached, gib / 2);
    later_on_stream(queue);
  }
  queue.synchronize();
  EXPECT_LE(stats().device_cached, gib);
}

}  // namespace
}  // namespace ferry::test
