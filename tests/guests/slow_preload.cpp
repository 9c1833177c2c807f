// Preloaded to hold a thread up just before the tracer reads its Python stack.
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int memfd_create(const char* name, unsigned flags) {
  if (gettid() != getpid()) {
    usleep(20'000);
  }
  return static_cast<int>(syscall(SYS_memfd_create, name, flags));
}
