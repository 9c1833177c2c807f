// Someone else's interposer, which reaches what it wraps through RTLD_NEXT.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuMemcpyHtoD_v2(CUdeviceptr dst, const void* src, size_t bytes) {
  std::puts("the other interposer saw an upload");
  return reinterpret_cast<decltype(&cuMemcpyHtoD_v2)>(dlsym(RTLD_NEXT, "cuMemcpyHtoD_v2"))(dst, src,
                                                                                           bytes);
}

pid_t getppid() noexcept {
  std::puts("the other interposer saw getppid");
  return reinterpret_cast<decltype(&getppid)>(dlsym(RTLD_NEXT, "getppid"))();
}
