#include "bench/matrices.hpp"

#include "bench/baseline.hpp"
#include "bench/data.hpp"

#include <ferry/fill.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

namespace ferry::tools {
namespace {

device_array<float> uploaded(const float* values, std::size_t count) {
  device_array<float> gpu(count);
  baseline::memcpy(values, gpu.data(), gpu.size_bytes());
  return gpu;
}

std::unique_ptr<float[]> drawn(std::size_t count, distribution kind, std::uint64_t seed) {
  std::unique_ptr<float[]> values = random_floats(count);
  if (kind == distribution::uniform) {
    return values;
  }
  for_each_part(
      count,
      [&](std::size_t first, std::size_t part) {
        std::mt19937_64 random(2 * first + seed);
        std::normal_distribution<float> normal;
        for (float& value : std::span(&values[first], part)) {
          const float sample = normal(random);
          value = kind == distribution::normal     ? sample
                  : kind == distribution::positive ? std::abs(sample)
                                                   : std::exp(sample);
        }
      },
      sizeof(float));
  return values;
}

}  // namespace

matrices::matrices(std::size_t m, std::size_t n, std::size_t k, bool also_on_gpu,
                   distribution values)
    : m_(m),
      n_(n),
      k_(k),
      a_(drawn(m * k, values, 0)),
      b_(drawn(k * n, values, 1)),
      c_(random_floats(m * n)) {
  if (also_on_gpu) {
    gpu_a_ = uploaded(a_.get(), m * k);
    gpu_b_ = uploaded(b_.get(), k * n);
    gpu_c_ = device_array<float>(m * n);
  }
}

std::string matrices::label() const {
  return m_ == n_ && n_ == k_ ? std::to_string(m_) : fmt::format("{}x{}x{}", m_, n_, k_);
}

workload matrices::work(const std::string& variant, const char* direction) const {
  return {
      fmt::format("{} {}", variant, label()),
      direction,
      (m_ * k_ + k_ * n_ + m_ * n_) * sizeof(float),
      {"TFLOP/s",
       2e-12 * static_cast<double>(m_) * static_cast<double>(n_) * static_cast<double>(k_), true}};
}

bench_case matrices::matmul_case(const std::string& name, bool writes_gpu,
                                 std::function<void()> run) {
  const auto poison = [this, writes_gpu](bool checked) {
    if (checked) {
      fill(std::span(writes_gpu ? gpu_c_.data() : c_.get(), m_ * n_),
           std::numeric_limits<float>::quiet_NaN());
    }
  };
  const auto verify = [this, name, writes_gpu] {
    if (writes_gpu) {
      baseline::memcpy(gpu_c_.data(), c_.get(), gpu_c_.size_bytes());
    }
    // FP32 stays well under this at any of these sizes, and TF32 does not.
    constexpr double max_error = 2e-5;
    errors_[name] = sampled_error();
    return errors_[name] < max_error;
  };
  return {name, std::move(run), poison, verify};
}

bench_case matrices::by_ferry(const std::string& name, bool from_gpu,
                              const matmul_options& options) {
  return matmul_case(name, from_gpu, [options, all = from_gpu ? on_gpu() : on_host()] {
    matmul(view<const float, 2>(all.a, {all.m, all.k}), view<const float, 2>(all.b, {all.k, all.n}),
           view<float, 2>(all.c, {all.m, all.n}), options);
  });
}

/// Estimates the relative error from a sample of elements, which includes the last row and column.
double matrices::sampled_error() const {
  constexpr std::size_t side = 48;
  std::mt19937_64 random(m_);
  double squared_error = 0;
  double squared_sum = 0;
  std::vector<double> column(k_);
  for (std::size_t across = 0; across < side; ++across) {
    const std::size_t j = across == 0 ? n_ - 1 : random() % n_;
    for (std::size_t inner = 0; inner < k_; ++inner) {
      column[inner] = b_[inner * n_ + j];
    }
    for (std::size_t down = 0; down < side; ++down) {
      const std::size_t i = down == 0 ? m_ - 1 : random() % m_;
      const double exact = std::inner_product(column.begin(), column.end(), &a_[i * k_], 0.0);
      squared_error += std::pow(c_[i * n_ + j] - exact, 2);
      squared_sum += exact * exact;
    }
  }
  return std::sqrt(squared_error / squared_sum);
}

}  // namespace ferry::tools
