#pragma once

#include "bench/bench_run.hpp"
#include "bench/cublas.hpp"

#include <ferry/array.hpp>
#include <ferry/matmul.hpp>

#include <map>
#include <memory>
#include <string>

namespace ferry::tools {

/// How the values of the operands are distributed. `positive` is the magnitude of `normal`.
enum class distribution { uniform, normal, positive, log_normal };

/// A product of random matrices in ordinary memory, and on the GPU if they are wanted there.
class matrices {
 public:
  matrices(std::size_t m, std::size_t n, std::size_t k, bool also_on_gpu,
           distribution values = distribution::uniform);

  [[nodiscard]] float_product on_host() const { return {m_, n_, k_, a_.get(), b_.get(), c_.get()}; }
  [[nodiscard]] float_product on_gpu() {
    return {m_, n_, k_, gpu_a_.data(), gpu_b_.data(), gpu_c_.data()};
  }

  /// The dimensions as text, such as "4096" or "1000x3000x5000".
  [[nodiscard]] std::string label() const;
  [[nodiscard]] workload work(const std::string& variant, const char* direction) const;

  /// Makes a case from `run`, which must leave the product on the GPU if `writes_gpu`, or else on
  /// the host.
  [[nodiscard]] bench_case matmul_case(const std::string& name, bool writes_gpu,
                                       std::function<void()> run);
  [[nodiscard]] bench_case by_ferry(const std::string& name, bool from_gpu,
                                    const matmul_options& options = {});

  /// The relative error against float64 that the named case had when it was last verified.
  [[nodiscard]] double error_of(const std::string& name) const { return errors_.at(name); }

 private:
  [[nodiscard]] double sampled_error() const;

  std::size_t m_;
  std::size_t n_;
  std::size_t k_;
  std::unique_ptr<float[]> a_;
  std::unique_ptr<float[]> b_;
  std::unique_ptr<float[]> c_;
  device_array<float> gpu_a_;
  device_array<float> gpu_b_;
  device_array<float> gpu_c_;
  std::map<std::string, double> errors_;
};

}  // namespace ferry::tools
