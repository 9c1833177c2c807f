#include "bench/cublas.hpp"

#include "bench/baseline.hpp"
#include "machine/machine.hpp"

#include <ferry/device.hpp>
#include <ferry/error.hpp>

#include <dlfcn.h>
#include <fmt/format.h>

namespace ferry::tools::cublas {
namespace {

void* library() {
  static void* const loaded =
      dlopen(fmt::format("libcublas.so.{}", CUDART_VERSION / 1000).c_str(), RTLD_NOW | RTLD_LOCAL);
  return loaded;
}

/// Calls a cuBLAS function by name. The prototype comes from the arguments, so that the build does
/// not need cuBLAS's headers.
template <class... Args>
void call(const char* name, Args... args) {
  auto* function = reinterpret_cast<int (*)(Args...)>(dlsym(library(), name));
  if (const int status = function == nullptr ? -1 : function(args...); status != 0) {
    throw error(fmt::format("ferry bench: {} failed with status {}", name, status));
  }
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
  call(name, handle, not_transposed, not_transposed, n, m, k, &one, product.b, n, product.a, k,
       &zero, product.c, n);
}

}  // namespace

std::string skipped() {
  if (on_host_backend()) {
    return "needs a GPU";
  }
  return library() == nullptr ? "cuBLAS is not on the library path" : "";
}

void multiply(const float_product& product) {
  static void* const handle = [] {
    void* made = nullptr;
    call("cublasCreate_v2", &made);
    return made;
  }();
  call_product<int>("cublasSgemm_v2", handle, product);
  baseline::wait();
}

void multiply_from_host(const float_product& product, int block_side) {
  static void* const handle = [] {
    void* made = nullptr;
    int device = current_device().get();
    call("cublasXtCreate", &made);
    call("cublasXtDeviceSelect", made, 1, &device);
    return made;
  }();
  call("cublasXtSetBlockDim", handle, block_side);
  call_product<std::size_t>("cublasXtSgemm", handle, product);
}

}  // namespace ferry::tools::cublas
