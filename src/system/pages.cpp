#include "system/pages.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <utility>

namespace ferry::detail {
namespace {

std::size_t misalignment(const std::byte* data, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(data) % alignment;
}

std::size_t gap_to_boundary(const std::byte* data, std::size_t alignment) {
  return (alignment - misalignment(data, alignment)) % alignment;
}

}  // namespace

std::size_t page_bytes() noexcept {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

page_mapping::page_mapping(std::size_t bytes, on_fork child)
    : bytes_(round_up(bytes, page_bytes())) {
  const std::size_t slack = bytes_ >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped = mmap(nullptr, bytes_ + slack, PROT_READ | PROT_WRITE,
                      (child == on_fork::share ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw out_of_memory(fmt::format(
        "ferry: the system refused {} ({} bytes) of host memory; free some or ask for less",
        format_byte_size(bytes), bytes));
  }
  data_ = static_cast<std::byte*>(mapped);
  if (slack != 0) {
    const std::size_t lead = gap_to_boundary(data_, huge_page_bytes);
    if (lead != 0) {
      munmap(data_, lead);
    }
    data_ += lead;
    munmap(data_ + bytes_, slack - lead);
    request_huge_pages(data_, bytes_);
  }
  if (child == on_fork::drop) {
    madvise(data_, bytes_, MADV_DONTFORK);
  }
}

page_mapping::page_mapping(page_mapping&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}

page_mapping& page_mapping::operator=(page_mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

page_mapping::~page_mapping() {
  if (data_ != nullptr) {
    munmap(data_, bytes_);
  }
}

bool is_mostly_untouched(const std::byte* data, std::size_t bytes) noexcept {
  constexpr std::size_t samples = 3;
  std::size_t absent = 0;
  for (std::size_t sample = 1; sample <= samples; ++sample) {
    const std::byte* probe = data + bytes / (samples + 1) * sample;
    unsigned char resident = 1;
    mincore(const_cast<std::byte*>(probe - misalignment(probe, page_bytes())), 1, &resident);
    absent += (resident & 1U) == 0 ? 1 : 0;
  }
  return absent > samples / 2;
}

void request_huge_pages(std::byte* data, std::size_t bytes) noexcept {
  const std::size_t lead = gap_to_boundary(data, huge_page_bytes);
  if (bytes >= lead + huge_page_bytes) {
    madvise(data + lead, (bytes - lead) / huge_page_bytes * huge_page_bytes, MADV_HUGEPAGE);
  }
}

void populate(std::byte* data, std::size_t bytes) noexcept {
  // MADV_POPULATE_WRITE, of Linux 5.14, which older C libraries do not name.
  constexpr int populate_write = 23;
  const std::size_t lead = misalignment(data, page_bytes());
  madvise(data - lead, bytes + lead, populate_write);
}

bool is_unreadable(const std::byte* address) noexcept {
  std::byte copy{};
  const iovec to{&copy, 1};
  const iovec from{const_cast<std::byte*>(address), 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

}  // namespace ferry::detail
