#include "io/input_file.hpp"

#include "engine/cpu_copy.hpp"
#include "plan/extents.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

namespace ferry::detail {
namespace {

/// Reading a gap this wide costs about as much as one more call.
constexpr std::ptrdiff_t widest_gap_to_read = 2 * kib;
constexpr std::ptrdiff_t scratch_bytes = 64 * kib;

/// The first axis from which inwards the runs lie close enough to be read with their gaps, and
/// the bytes that one turn of that axis spans.
struct close_axes {
  std::size_t first;
  std::ptrdiff_t turn_bytes;
};

close_axes find_close_axes(const shape& form) {
  close_axes found{form.axes().size(), form.run};
  for (std::ptrdiff_t span = form.run; found.first > 0;) {
    const axis& outer = form.axes()[found.first - 1];
    if (span > scratch_bytes || outer.src_stride <= 0 ||
        outer.src_stride - span > widest_gap_to_read) {
      break;
    }
    found = {found.first - 1, span};
    span += (outer.extent - 1) * outer.src_stride;
  }
  return found;
}

}  // namespace

class input_file::reading_end final : public host_end {
 public:
  reading_end(const input_file& source, leg positions)
      : source_(source), positions_(std::move(positions)) {}

  void move(byte_range range, std::byte* wire, stores /*kind*/) const override {
    // Threads that make many short reads through one descriptor fight over its use count.
    descriptor own;
    positions_.for_each_piece(range, wire, [&](const piece& part) {
      constexpr std::ptrdiff_t most_shared_reads = 16;
      if (!own && part.strided != nullptr && part.strided->runs() > most_shared_reads) {
        own = descriptor(::open(source_.file_.path().c_str(), O_RDONLY | O_CLOEXEC));
      }
      read_piece((own ? own : source_.file_).get(), part);
    });
  }

 private:
  void read_piece(int from, const piece& part) const {
    const std::ptrdiff_t origin = part.src - unreal_address();
    if (part.strided == nullptr) {
      source_.read(from, origin, part.dst, part.bytes);
      return;
    }
    const std::span<const axis> axes = part.strided->axes();
    const close_axes close = find_close_axes(*part.strided);
    shape within{.run = part.strided->run};
    for (const axis& each : axes.subspan(close.first)) {
      within.push(each);
    }
    for_each_offset(axes.first(close.first), [&](std::ptrdiff_t offset, std::ptrdiff_t to) {
      if (within.rank == 0) {
        source_.read(from, origin + offset, part.dst + to, within.run);
      } else {
        read_with_gaps(from, origin + offset, part.dst + to, within, close.turn_bytes);
      }
    });
  }

  void read_with_gaps(int from, std::ptrdiff_t offset, std::byte* into, shape form,
                      std::ptrdiff_t turn_bytes) const {
    alignas(64) std::byte scratch[scratch_bytes];
    const axis outer = form.axes().front();
    const std::ptrdiff_t most_turns = (scratch_bytes - turn_bytes) / outer.src_stride + 1;
    for (std::ptrdiff_t done = 0; done < outer.extent; done += most_turns) {
      const std::ptrdiff_t turns = std::min(most_turns, outer.extent - done);
      source_.read(from, offset + done * outer.src_stride, scratch,
                   (turns - 1) * outer.src_stride + turn_bytes);
      form.axes().front().extent = turns;
      copy_piece({scratch, into + done * outer.dst_stride, form.bytes(), &form}, stores::cached);
    }
  }

  const input_file& source_;
  leg positions_;
};

void refuse_file(const std::filesystem::path& path, std::string_view cause) {
  throw file_error({}, fmt::format("ferry: cannot read '{}': {}", path.string(), cause));
}

input_file::input_file(std::filesystem::path path)
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    : path_(std::move(path)), file_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat facts{};
  if (!file_ || fstat(file_.get(), &facts) != 0) {
    fail(errno);
  }
  if (S_ISDIR(facts.st_mode)) {
    fail(EISDIR);
  }
  if (!S_ISREG(facts.st_mode)) {
    refuse_file(path_, "it is a pipe or a device; store its contents in a file first");
  }
  size_ = facts.st_size;
}

std::string input_file::text(std::ptrdiff_t offset, std::ptrdiff_t count,
                             std::string_view what) const {
  require_size(static_cast<std::uint64_t>(offset + count), what);
  std::string contents(static_cast<std::size_t>(count), '\0');
  read(file_.get(), offset, reinterpret_cast<std::byte*>(contents.data()), count);
  return contents;
}

void input_file::require_size(std::uint64_t end, std::string_view what) const {
  if (end > static_cast<std::uint64_t>(size_)) {
    refuse_file(path_, fmt::format("it is truncated: {} runs to byte {}, past its end at {}; "
                                   "download or write it again",
                                   what, end, size_));
  }
}

std::unique_ptr<host_end> input_file::open(leg positions) const {
  // This doubles the kernel's read-ahead, which only a reader of most of the file can use.
  posix_fadvise(file_.get(), 0, 0,
                positions.bytes() >= size_ / 2 ? POSIX_FADV_SEQUENTIAL : POSIX_FADV_NORMAL);
  return std::make_unique<reading_end>(*this, std::move(positions));
}

void input_file::read(int from, std::ptrdiff_t offset, std::byte* into,
                      std::ptrdiff_t count) const {
  for (std::ptrdiff_t done = 0; done < count;) {
    const ssize_t got =
        pread(from, into + done, static_cast<std::size_t>(count - done), offset + done);
    if (got == 0) {
      refuse_file(path_, fmt::format("it was truncated while open: it had {} bytes, and byte {} "
                                     "is gone; load it once its writer has ended",
                                     size_, offset + done));
    }
    if (got < 0 && errno != EINTR) {
      fail(errno);
    }
    done += std::max<ssize_t>(got, 0);
  }
}

void input_file::fail(int code) const {
  const std::error_code cause(code, std::generic_category());
  throw file_error(cause,
                   fmt::format("ferry: cannot read '{}': {}", path_.string(), cause.message()));
}

}  // namespace ferry::detail
