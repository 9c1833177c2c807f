#include "codec/crc32c.hpp"
#include "engine/packers/stored_tiles.hpp"

#include <algorithm>

namespace ferry::detail {
namespace {

class file_tiles_packer final : public host_packer {
 public:
  file_tiles_packer(const file_access& file, std::span<const stored_part> parts,
                    read_progress progress)
      : counter_(progress.counter) {
    piece_list in_file;
    placed_part next{};
    for (const stored_part& each : parts) {
      next.part = each;
      parts_.push_back(next);
      const auto bytes = static_cast<std::ptrdiff_t>(each.bytes);
      next.start += bytes;
      if (each.filed != nullptr) {
        in_file.add({each.filed->offsets()[each.first_tile], 0}, bytes);
        next.start_in_reader += bytes;
        next.first_sum += each.end_tile - each.first_tile;
      }
    }
    reader_ = file.packer(pack_map(in_file, side::src, side::src, true));
    partial_sums_ = std::vector<std::atomic<std::uint64_t>>(next.first_sum);
    original_per_byte_ =
        static_cast<double>(progress.original_bytes) / static_cast<double>(next.start);
  }

  [[nodiscard]] int max_threads() const noexcept override { return reader_->max_threads(); }

  void move(byte_range range, std::byte* packed, stores /*kind*/) const override {
    const std::ptrdiff_t end = range.first + range.count;
    auto each = std::ranges::upper_bound(parts_, range.first, {}, &placed_part::start) - 1;
    for (std::ptrdiff_t at = range.first, count = 0; at < end; at += count, ++each) {
      const std::ptrdiff_t skipped = at - each->start;
      count = std::min(end - at, static_cast<std::ptrdiff_t>(each->part.bytes) - skipped);
      std::byte* into = packed + (at - range.first);
      if (each->part.filed == nullptr) {
        std::copy_n(each->part.memory + skipped, count, into);
      } else {
        // The bytes are summed while this core's cache still has them.
        reader_->move({each->start_in_reader + skipped, count}, into, stores::cached);
        check(*each, static_cast<std::uint64_t>(skipped), {into, static_cast<std::size_t>(count)});
      }
    }
    if (counter_ != nullptr) {
      *counter_ += static_cast<std::size_t>(static_cast<double>(range.count) * original_per_byte_);
    }
  }

 private:
  struct placed_part {
    stored_part part;
    /// In this packer's sequence, and in that of `reader_`.
    std::ptrdiff_t start;
    std::ptrdiff_t start_in_reader;
    /// Its first tile's entry in `partial_sums_`.
    std::size_t first_sum;
  };

  void check(const placed_part& from, std::uint64_t skipped,
             std::span<const std::byte> bytes) const {
    const stored_part& part = from.part;
    const std::uint64_t* offsets = part.filed->offsets();
    std::uint64_t at = offsets[part.first_tile] + skipped;
    auto tile = static_cast<std::size_t>(
        std::upper_bound(offsets + part.first_tile, offsets + part.end_tile, at) - offsets - 1);
    for (; !bytes.empty(); ++tile) {
      const std::uint64_t size = offsets[tile + 1] - offsets[tile];
      const std::uint64_t count = std::min<std::uint64_t>(bytes.size(), offsets[tile + 1] - at);
      std::uint32_t sum = crc32c(bytes.first(count));
      bytes = bytes.subspan(count);
      at += count;
      if (count != size) {
        // Other tasks read the rest of this tile. The one that brings its last bytes checks it.
        std::atomic<std::uint64_t>& shared = partial_sums_[from.first_sum + tile - part.first_tile];
        shared ^= crc32c_shifted(sum, offsets[tile + 1] - at);
        const std::uint64_t so_far = shared += count << 32U;
        if (so_far >> 32U != size) {
          continue;
        }
        sum = static_cast<std::uint32_t>(so_far);
      }
      part.filed->in_file->require_checksum(tile, sum);
    }
  }

  std::vector<placed_part> parts_;
  std::unique_ptr<host_packer> reader_;
  /// For each tile, how many bytes have been read, and in the low half their checksum.
  mutable std::vector<std::atomic<std::uint64_t>> partial_sums_;
  std::atomic<std::size_t>* counter_;
  double original_per_byte_ = 0;
};

}  // namespace

std::unique_ptr<host_packer> checking_packer(const file_access& file,
                                             std::span<const stored_part> parts,
                                             read_progress progress) {
  return std::make_unique<file_tiles_packer>(file, parts, progress);
}

}  // namespace ferry::detail
