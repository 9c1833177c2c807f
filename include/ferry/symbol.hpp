#pragma once

#include <ferry/as_view.hpp>
#include <ferry/error.hpp>
#include <ferry/space.hpp>
#include <ferry/view.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace ferry {

/// A `__constant__` or `__device__` variable of the current GPU as a view, for `copy` and `fill`.
///
/// An array keeps its extents, which `copy` checks. Any other variable becomes a one-axis view of
/// one element.
///
/// @throws invalid_argument if `variable` is not a device variable.
template <class T>
[[nodiscard]] auto symbol(T& variable) {
  // Only the caller's own CUDA runtime knows its symbols, so this cannot move into the library.
  void* address = nullptr;
  const cudaError_t status =
      cudaGetSymbolAddress(&address, static_cast<const void*>(std::addressof(variable)));
  if (status == cudaErrorInvalidSymbol) {
    static_cast<void>(cudaGetLastError());
    throw invalid_argument(
        "ferry::symbol: the argument is not a device variable; pass the __constant__ or "
        "__device__ variable itself");
  }
  check(status);
  using element = std::remove_all_extents_t<T>;
  if constexpr (std::is_array_v<T>) {
    return view<element, static_cast<int>(std::rank_v<T>), device_space>(
        static_cast<element*>(address), as_view(variable).extents());
  } else {
    return view<element, 1, device_space>(static_cast<element*>(address), {1});
  }
}

}  // namespace ferry
