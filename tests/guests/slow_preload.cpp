// Preloaded to delay a thread just before the tracer reads its Python stack. The delay only widens
// the window in which Python can exit meanwhile, and the test passes whatever its length.
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int memfd_create(const char* name, unsigned flags) {
  if (gettid() != getpid()) {
    usleep(20'000);
  }
  return static_cast<int>(syscall(SYS_memfd_create, name, flags));
}
