// Intercepts driver calls, in each of the three ways that a program can find an entry point: the
// dynamic linker, `dlsym` and `cuGetProcAddress`.
#include "driver/loaded_driver.hpp"
#include "run/dispatch.hpp"
#include "run/stream_lock.hpp"
#include "run/trampolines.hpp"
#include "run/work_calls.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#undef cuGetProcAddress

namespace ferry::tools {
namespace {

using dlsym_function = void*(void*, const char*);

dlsym_function* real_dlsym() noexcept {
  static constinit std::atomic<void*> found = nullptr;
  return reinterpret_cast<dlsym_function*>(cached_symbol(found, [] {
    void* real = nullptr;
    for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
      real = real != nullptr ? real : dlvsym(RTLD_NEXT, "dlsym", version);
    }
    return real;
  }));
}

template <bool PerThread>
CUstream explicit_stream(CUstream given) noexcept {
  if (given != nullptr) {
    return given;
  }
  return PerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

template <bool PerThread>
struct on_work {
  static CUresult handle(auto* real, auto... args) {
    const shared_stream_lock lock(explicit_stream<PerThread>(stream_among(args...)));
    return real(args...);
  }
};

template <bool PerThread>
struct on_copy {
  static CUresult handle(auto* real, auto... args) {
    copy_call call = describe(args...);
    call.stream = explicit_stream<PerThread>(call.stream);
    return try_to_accelerate(call) ? CUDA_SUCCESS : on_work<PerThread>::handle(real, args...);
  }
};

struct on_destroy {
  static CUresult handle(auto* real, CUcontext context) {
    // The context is remembered by id, because the driver may give its handle to a new context as
    // soon as this one is destroyed.
    const std::uint64_t id = engine_id_of(context);
    const CUresult status = real(context);
    if (status == CUDA_SUCCESS && id != 0) {
      forget_context(id);
    }
    return status;
  }
};

struct on_lookup {
  static CUresult handle(auto* real, const char* name, void** found, int version, cuuint64_t flags,
                         auto... result);
};

using first_lookup = CUresult(const char*, void**, int, cuuint64_t);
using second_lookup = CUresult(const char*, void**, int, cuuint64_t,
                               CUdriverProcAddressQueryResult*);

struct entry {
  const char* symbol;
  /// The `cuGetProcAddress` requests that return this symbol: the name, the first CUDA version, and
  /// the flags, which choose between the legacy and the per-thread default stream.
  const char* name;
  int since;
  cuuint64_t refused_flags;
  cuuint64_t needed_flags;
  void* (*wrap)(void* real) noexcept;
};

constexpr cuuint64_t per_thread_flag = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;

constexpr int first_per_thread = 7000;

// NOLINTBEGIN(bugprone-macro-parentheses): `handler` is a template
// clang-format off
#define FERRY_ENTRIES(handler, since, name, symbol, suffix, parameters) \
  entry{symbol, name, since, per_thread_flag, 0, \
        trampolines<handler<false>, CUresult parameters>::wrap}, \
  entry{symbol suffix, name, std::max(since, first_per_thread), 0, per_thread_flag, \
        trampolines<handler<true>, CUresult parameters>::wrap},
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)
#define FERRY_COPY_ENTRIES(name, version, suffix, parameters, ...) \
  FERRY_ENTRIES(on_copy, 3020, #name, #name #version, #suffix, parameters)
#define FERRY_WORK_ENTRIES(since, name, version, suffix, parameters, ...) \
  FERRY_ENTRIES(on_work, since, #name, #name #version, #suffix, parameters)

/// Every hooked entry point. A look-up takes the first match, so newer versions come first.
constexpr std::array entries{entry{"cuGetProcAddress_v2", "cuGetProcAddress", 12000, 0, 0,
                                   trampolines<on_lookup, second_lookup>::wrap},
                             entry{"cuGetProcAddress", "cuGetProcAddress", 11030, 0, 0,
                                   trampolines<on_lookup, first_lookup>::wrap},
                             entry{"cuCtxDestroy_v2", "cuCtxDestroy", 4000, 0, 0,
                                   trampolines<on_destroy, CUresult(CUcontext)>::wrap},
                             FERRY_FOR_EACH_COPY_CALL(FERRY_COPY_ENTRIES)
                                 FERRY_FOR_EACH_WORK_CALL(FERRY_WORK_ENTRIES)};

const entry* entry_with_symbol(const char* symbol) noexcept {
  if (std::strncmp(symbol, "cu", 2) != 0) {
    return nullptr;
  }
  for (const entry& each : entries) {
    if (std::strcmp(each.symbol, symbol) == 0) {
      return &each;
    }
  }
  return nullptr;
}

CUresult on_lookup::handle(auto* real, const char* name, void** found, int version,
                           cuuint64_t flags, auto... result) {
  const CUresult status = real(name, found, version, flags, result...);
  if (status != CUDA_SUCCESS || *found == nullptr || inside_ferry()) {
    return status;
  }
  for (const entry& each : entries) {
    if (std::strcmp(each.name, name) != 0 || version < each.since ||
        (flags & each.refused_flags) != 0 || (flags & each.needed_flags) != each.needed_flags) {
      continue;
    }
    // A later CUDA may give this name a different signature. The result is wrapped only if it is
    // the same function that the newest known version gets.
    constexpr int newest_known = 13000;
    void* known = *found;
    if (version > newest_known) {
      real(name, &known, newest_known, flags, decltype(result)()...);
    }
    *found = known == *found ? each.wrap(known) : *found;
    break;
  }
  return status;
}

/// Looks `symbol` up in the driver. `find_in_driver` would call the hooked `dlsym` and recurse.
void* in_loaded_driver(const char* symbol) noexcept {
  void* driver = loaded_driver();
  return driver == nullptr ? nullptr : real_dlsym()(driver, symbol);
}

/// A program that probes for a driver, or for a newer one, must not find the symbols exported here.
void* dlsym_past_ferry(void* /*library*/, const char* symbol) {
  return real_dlsym()(RTLD_NEXT, symbol);
}

bool is_ferrys(void* address) noexcept {
  Dl_info found{};
  Dl_info own{};
  return dladdr(address, &found) != 0 && dladdr(&entries, &own) != 0 &&
         found.dli_fbase == own.dli_fbase;
}

void* dlsym_and_wrap(void* library, const char* symbol) {
  void* real = real_dlsym()(library, symbol);
  if (real != nullptr && is_ferrys(real)) {
    return in_loaded_driver(symbol) != nullptr ? real : dlsym_past_ferry(library, symbol);
  }
  return real == nullptr ? nullptr : entry_with_symbol(symbol)->wrap(real);
}

/// Handles a call that the dynamic linker bound to one of this library's exports. It looks in the
/// driver itself if `RTLD_NEXT` fails, since a driver that a plug-in loaded is not in the global
/// scope.
template <class Handler, class... Args>
CUresult call_next(std::atomic<void*>& next, const char* symbol, Args... args) {
  auto* real = reinterpret_cast<CUresult (*)(Args...)>(cached_symbol(next, [symbol] {
    void* global = real_dlsym()(RTLD_NEXT, symbol);
    return global != nullptr ? global : in_loaded_driver(symbol);
  }));
  return real == nullptr ? CUDA_ERROR_NOT_INITIALIZED : Handler::handle(real, args...);
}

}  // namespace

/// Returns the function to which the `dlsym` stub below jumps.
extern "C" __attribute__((used)) dlsym_function* ferry_choose_dlsym(void* library,
                                                                    const char* symbol) noexcept {
  if (library == RTLD_NEXT || symbol == nullptr || entry_with_symbol(symbol) == nullptr ||
      inside_ferry()) {
    return real_dlsym();
  }
  if (library == RTLD_DEFAULT) {
    return in_loaded_driver(symbol) != nullptr ? real_dlsym() : dlsym_past_ferry;
  }
  return dlsym_and_wrap;
}

}  // namespace ferry::tools

// `dlsym` finds its caller by the return address, and `RTLD_NEXT` searches from there. So this
// must jump and not call, which only assembly guarantees.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  endbr64
  push %rdi
  push %rsi
  push %rsi
  call ferry_choose_dlsym
  pop %rsi
  pop %rsi
  pop %rdi
  jmp *%rax
  .size dlsym, . - dlsym
  .popsection
)");
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, %function
  .balign 4
dlsym:
  hint 34
  stp x0, x1, [sp, -32]!
  str x30, [sp, 16]
  bl ferry_choose_dlsym
  mov x16, x0
  ldr x30, [sp, 16]
  ldp x0, x1, [sp], 32
  br x16
  .size dlsym, . - dlsym
  .popsection
)");
#endif

#define FERRY_EXPORT(symbol, handler, parameters, ...)                           \
  extern "C" __attribute__((visibility("default"))) CUresult symbol parameters { \
    using namespace ferry::tools;                                                \
    static constinit std::atomic<void*> next = nullptr;                          \
    return call_next<handler>(next, #symbol, __VA_ARGS__);                       \
  }

#define FERRY_COPY_EXPORTS(name, version, suffix, parameters, ...)     \
  FERRY_EXPORT(name##version, on_copy<false>, parameters, __VA_ARGS__) \
  FERRY_EXPORT(name##version##suffix, on_copy<true>, parameters, __VA_ARGS__)
#define FERRY_WORK_EXPORTS(since, name, version, suffix, parameters, ...) \
  FERRY_EXPORT(name##version, on_work<false>, parameters, __VA_ARGS__)    \
  FERRY_EXPORT(name##version##suffix, on_work<true>, parameters, __VA_ARGS__)

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
FERRY_FOR_EACH_COPY_CALL(FERRY_COPY_EXPORTS)
FERRY_FOR_EACH_WORK_CALL(FERRY_WORK_EXPORTS)
FERRY_EXPORT(cuCtxDestroy_v2, on_destroy, (CUcontext context), context)
FERRY_EXPORT(cuGetProcAddress, on_lookup,
             (const char* name, void** found, int version, cuuint64_t flags), name, found, version,
             flags)
FERRY_EXPORT(cuGetProcAddress_v2, on_lookup,
             (const char* name, void** found, int version, cuuint64_t flags,
              CUdriverProcAddressQueryResult* result),
             name, found, version, flags, result)
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
