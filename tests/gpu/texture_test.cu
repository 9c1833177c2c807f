#include "support/support.hpp"

#include <ferry/ferry.hpp>

#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ferry::test {
namespace {

template <class Texture, class Result>
__global__ void sample(Texture texture, view<const float3, 1> points, view<Result, 1> out) {
  const float3 at = points[threadIdx.x];
  if constexpr (requires { texture(at.x, at.y, at.z); }) {
    out[threadIdx.x] = texture(at.x, at.y, at.z);
  } else if constexpr (requires { texture(at.x, at.y); }) {
    out[threadIdx.x] = texture(at.x, at.y);
  } else {
    out[threadIdx.x] = texture(at.x);
  }
}

template <class Texture>
auto sampled(const Texture& texture, const std::vector<float3>& points) {
  using result = typename decltype(texture.view())::result_type;
  device_array<float3> at(points.size());
  device_array<result> out(points.size());
  copy(points, at);
  sample<decltype(texture.view()), result>
      <<<1, points.size()>>>(texture.view(), at.view(), out.view());
  check(cudaDeviceSynchronize());
  return peek_values(out.data(), out.size());
}

/// The texel that `index` reads, or -1 for the border.
int addressed(int index, int extent, address_mode mode) {
  const auto modulo = [](int value, int by) { return (value % by + by) % by; };
  switch (mode) {
    case address_mode::wrap: return modulo(index, extent);
    case address_mode::mirror:
      return std::min(modulo(index, 2 * extent), modulo(-1 - index, 2 * extent));
    case address_mode::border: return index >= 0 && index < extent ? index : -1;
    case address_mode::clamp: break;
  }
  return std::clamp(index, 0, extent - 1);
}

/// What the programming guide says a read gives, one axis at a time from the fastest.
double reference(const float* texels, const int* extents, const float* at, int rank,
                 const texture_options& options) {
  if (rank == 0) {
    return *texels;
  }
  const int axis = rank - 1;
  const int stride = std::reduce(extents, extents + axis, 1, std::multiplies());
  const auto inner = [&](double index) {
    const int found = addressed(static_cast<int>(index), extents[axis], options.address);
    return found < 0 ? 0.0 : reference(texels + found * stride, extents, at, axis, options);
  };
  const double position = at[axis] * (options.normalized_coordinates ? extents[axis] : 1.0);
  if (options.filter == filter_mode::point) {
    return inner(std::floor(position));
  }
  const double below = std::floor(position - 0.5);
  return std::lerp(inner(below), inner(below + 1), position - 0.5 - below);
}

template <int Rank, class Storage>
void check_every_mode(Storage storage) {
  std::mt19937_64 random(Rank);
  std::vector<float> texels(storage.size());
  std::ranges::generate(texels,
                        [&] { return static_cast<float>(between(random, 0, 1000)) / 1000; });
  copy(texels, storage);
  std::array<int, 3> extents{1, 1, 1};
  std::reverse_copy(storage.extents().data(), storage.extents().data() + Rank, extents.begin());
  for (const filter_mode filter : {filter_mode::point, filter_mode::linear}) {
    for (const address_mode address :
         {address_mode::clamp, address_mode::border, address_mode::wrap, address_mode::mirror}) {
      for (const bool normalized : {true, false}) {
        if (!normalized && (address == address_mode::wrap || address == address_mode::mirror)) {
          continue;
        }
        const texture_options options{filter, address, normalized};
        // Odd sixteenths of a texel: never on an edge, and exact in the filter's 8 bits.
        const auto coordinate = [&](int extent) {
          const float texel =
              static_cast<float>(2 * between(random, -8 * extent, 16 * extent) + 1) / 16;
          return normalized ? texel / static_cast<float>(extent) : texel;
        };
        std::vector<float3> points(512);
        std::ranges::generate(points, [&] {
          return float3{coordinate(extents[0]), coordinate(extents[1]), coordinate(extents[2])};
        });
        const std::vector<float> actual = sampled(texture<float, Rank>(storage, options), points);
        for (std::size_t index = 0; index < points.size(); ++index) {
          const std::array at{points[index].x, points[index].y, points[index].z};
          ASSERT_NEAR(actual[index],
                      reference(texels.data(), extents.data(), at.data(), Rank, options),
                      filter == filter_mode::point ? 0 : 0.01)
              << "filter " << static_cast<int>(filter) << ", address " << static_cast<int>(address)
              << ", normalized " << normalized;
        }
      }
    }
  }
}

class TextureKernel : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_GPU(); }
};

TEST_F(TextureKernel, OneAxisMatchesTheReference) { check_every_mode<1>(cuda_array<float, 1>(13)); }
TEST_F(TextureKernel, TwoAxesMatchTheReference) {
  check_every_mode<2>(cuda_array<float, 2>(7, 13));
}
TEST_F(TextureKernel, ThreeAxesMatchTheReference) {
  check_every_mode<3>(cuda_array<float, 3>(5, 7, 13));
}
TEST_F(TextureKernel, PitchedMemoryMatchesTheReference) {
  check_every_mode<2>(pitched_array<float, 2>(7, 13));
}

TEST_F(TextureKernel, NormalizedAndHalfReadsGiveFloats) {
  cuda_array<uchar4, 1> colours(1);
  copy(std::vector{uchar4{0, 51, 255, 102}}, colours);
  const texture<uchar4, 1, read_mode::normalized> outlives_its_array(colours);
  colours = {};
  const float4 colour = sampled(outlives_its_array, {{0.5F, 0, 0}}).front();
  EXPECT_FLOAT_EQ(colour.y, 0.2F);
  EXPECT_FLOAT_EQ(colour.z, 1.0F);

  cuda_array<__half, 1> halves(2);
  copy(std::vector{__float2half(1), __float2half(2)}, halves);
  EXPECT_FLOAT_EQ(sampled(texture(halves, {.filter = filter_mode::linear}), {{1.0F, 0, 0}}).front(),
                  1.5F);
}

__global__ void fetch_backwards(texture_view<int, 1> source, view<int, 1> out) {
  out[threadIdx.x] = source[blockDim.x - 1 - threadIdx.x];
}

TEST_F(TextureKernel, LinearMemoryIsReadByIndex) {
  device_array<int> numbers(3);
  device_array<int> out(3);
  copy(std::vector{1, 2, 3}, numbers);
  const texture<int, 1> over(numbers);
  fetch_backwards<<<1, 3>>>(over.view(), out.view());
  check(cudaDeviceSynchronize());
  EXPECT_EQ(peek_values(out.data(), 3), (std::vector{3, 2, 1}));
}

template <class T, int Rank>
__global__ void mirror_rows(surface_view<T, Rank> from, surface_view<T, Rank> to) {
  const int x = threadIdx.x;
  const int mirrored = blockDim.x - 1 - x;
  if constexpr (Rank == 1) {
    to.write(from.read(x), mirrored);
  } else if constexpr (Rank == 2) {
    to.write(from.read(x, threadIdx.y), mirrored, threadIdx.y);
  } else {
    to.write(from.read(x, threadIdx.y, threadIdx.z), mirrored, threadIdx.y, threadIdx.z);
  }
}

template <class T, int Rank>
void check_surface(const dims<Rank>& extents, dim3 threads) {
  cuda_array<T, Rank> first(extents);
  cuda_array<T, Rank> second(extents);
  std::vector<T> texels(first.size());
  std::ranges::copy(random_bytes(texels.size() * sizeof(T)),
                    std::as_writable_bytes(std::span(texels)).begin());
  copy(texels, first);
  mirror_rows<<<1, threads>>>(surface(first).view(), surface(second).view());
  std::vector<T> actual(texels.size());
  copy(second, actual);
  for (auto row = texels.begin(); row != texels.end(); row += threads.x) {
    std::reverse(row, row + threads.x);
  }
  EXPECT_TRUE(same(std::as_bytes(std::span(actual)), std::as_bytes(std::span(texels))));
}

TEST_F(TextureKernel, SurfacesAreReadAndWrittenByElement) {
  check_surface<short, 1>({9}, {9});
  check_surface<uchar4, 2>({5, 9}, {9, 5});
  check_surface<int4, 3>({3, 5, 9}, {9, 5, 3});
}

}  // namespace
}  // namespace ferry::test
