// Runs its program's work as a library's constructor, and so under the loader's lock.
#include <dlfcn.h>

namespace {

__attribute__((constructor)) void construct() {
  reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "while_loading"))();
}

}  // namespace
