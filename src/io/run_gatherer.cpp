#include "io/run_gatherer.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <climits>

namespace ferry::detail {

run_gatherer::~run_gatherer() {
  if (mapping_ != nullptr) {
    munmap(mapping_, static_cast<std::size_t>(size_));
  }
}

bool run_gatherer::gather(std::ptrdiff_t offset, std::byte* into, const shape& form) {
  std::call_once(mapped_, [this] {
    void* mapping = mmap(nullptr, static_cast<std::size_t>(size_), PROT_READ, MAP_SHARED, file_, 0);
    mapping_ = mapping == MAP_FAILED ? nullptr : static_cast<std::byte*>(mapping);
  });
  if (mapping_ == nullptr || failed_) {
    return false;
  }
  std::array<iovec, IOV_MAX> runs;
  std::size_t count = 0;
  std::ptrdiff_t begin = 0;
  std::ptrdiff_t end = 0;
  // The runs are the call's local side, which costs far less for each than its remote side does.
  const auto flush = [&] {
    const iovec joined{into + begin, static_cast<std::size_t>(end - begin)};
    if (count > 0 && !failed_ &&
        process_vm_writev(getpid(), runs.data(), count, &joined, 1, 0) != end - begin) {
      failed_ = true;
    }
    count = 0;
  };
  for_each_offset(form.axes(), [&](std::ptrdiff_t from, std::ptrdiff_t to) {
    if (to != end || count == runs.size()) {
      flush();
      begin = to;
    }
    runs[count++] = {mapping_ + offset + from, static_cast<std::size_t>(form.run)};
    end = to + form.run;
  });
  flush();
  // The last page of a file that was cut reads as zeros past the cut.
  struct stat facts{};
  return !failed_ && fstat(file_, &facts) == 0 && facts.st_size >= size_;
}

}  // namespace ferry::detail
