#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <utility>

namespace ferry::tools {

/// Hands out trampolines that send calls of one driver function through `Handler`. Each trampoline
/// remembers the exact function that it wraps, so another library that intercepts the same call is
/// never sent back into itself.
template <class Handler, class Function>
class trampolines;

template <class Handler, class... Args>
class trampolines<Handler, CUresult(Args...)> {
 public:
  /// Returns the trampoline for `real`, or `real` itself if all trampolines are in use.
  static void* wrap(void* real) noexcept {
    return wrap_in(reinterpret_cast<function*>(real), std::make_index_sequence<slots>());
  }

 private:
  using function = CUresult(Args...);
  static constexpr std::size_t slots = 8;

  template <std::size_t Slot>
  static CUresult call(Args... args) {
    return Handler::handle(reals[Slot].load(std::memory_order_relaxed), args...);
  }

  template <std::size_t... Slot>
  static void* wrap_in(function* real, std::index_sequence<Slot...> /*slots*/) noexcept {
    constexpr std::array<function*, slots> calls{call<Slot>...};
    for (std::size_t slot = 0; slot < slots; ++slot) {
      function* held = nullptr;
      if (reals[slot].compare_exchange_strong(held, real) || held == real) {
        return reinterpret_cast<void*>(calls[slot]);
      }
    }
    return reinterpret_cast<void*>(real);
  }

  static constinit inline std::array<std::atomic<function*>, slots> reals{};
};

}  // namespace ferry::tools
