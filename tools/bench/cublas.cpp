#include "bench/cublas.hpp"

#include "bench/baseline.hpp"
#include "bench/loaded_library.hpp"
#include "machine/machine.hpp"

#include <ferry/device.hpp>

#include <fmt/format.h>

namespace ferry::tools::cublas {
namespace {

const loaded_library& library() {
  static const loaded_library loaded(fmt::format("libcublas.so.{}", CUDART_VERSION / 1000));
  return loaded;
}

constexpr int not_transposed = 0;
constexpr float one = 1;
constexpr float zero = 0;

/// cuBLAS is column-major, so it is asked for the transposed product.
template <class Size>
void call_product(const char* name, void* handle, const float_product& product) {
  const auto m = static_cast<Size>(product.m);
  const auto n = static_cast<Size>(product.n);
  const auto k = static_cast<Size>(product.k);
  library().call(name, handle, not_transposed, not_transposed, n, m, k, &one, product.b, n,
                 product.a, k, &zero, product.c, n);
}

}  // namespace

std::string skipped() {
  if (on_host_backend()) {
    return "needs a GPU";
  }
  return library().found() ? "" : "cuBLAS is not on the library path";
}

void multiply(const float_product& product) {
  static void* const handle = [] {
    void* made = nullptr;
    library().call("cublasCreate_v2", &made);
    return made;
  }();
  call_product<int>("cublasSgemm_v2", handle, product);
  baseline::wait();
}

void multiply_from_host(const float_product& product, int block_side) {
  static void* const handle = [] {
    void* made = nullptr;
    int device = current_device().get();
    library().call("cublasXtCreate", &made);
    library().call("cublasXtDeviceSelect", made, 1, &device);
    return made;
  }();
  library().call("cublasXtSetBlockDim", handle, block_side);
  call_product<std::size_t>("cublasXtSgemm", handle, product);
}

}  // namespace ferry::tools::cublas
