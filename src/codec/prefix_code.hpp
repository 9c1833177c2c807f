#pragma once

#include "codec/tile_format.hpp"

// The prefix code for the top bytes of a tile's values. The CPU and the GPU share this file.
//
// A *symbol* is the codeword for an exponent's rank and then the top byte's other bits, or else the
// escape codeword and then the whole byte. It has at most 16 bits. Streams start at a word's top.
namespace ferry::detail {

inline constexpr unsigned prefix_codes = 4;
inline constexpr unsigned escape_rank = ranked_exponents;

/// The length of a codeword, or 0 for a rank that has none. Choosing among these few codes comes
/// within 0.1 bits of the entropy of weights and activations, and needs no tree to be built.
FERRY_HOST_DEVICE constexpr unsigned codeword_bits(unsigned code, unsigned rank) noexcept {
  // One digit for each rank, and the last for the escape.
  const std::uint64_t digits = code == 0   ? 0x1333'4567'8000'0008U   // Many zeros.
                               : code == 1 ? 0x2223'4567'8000'0008U   // A normal distribution.
                               : code == 2 ? 0x2233'4455'6677'8888U   // Rows of several scales.
                                           : 0x3333'3344'5566'7777U;  // A wide range.
  return static_cast<unsigned>(digits >> (4 * (escape_rank - rank))) & 15U;
}

/// Orders exponents by their count, and then by their value, so that every encoder ranks alike.
FERRY_HOST_DEVICE constexpr unsigned ranking_key(unsigned count, unsigned exponent) noexcept {
  return count << 8U | exponent;
}

/// Fills in the code and the exponents of `header`. Each call of `next_key()` must give the largest
/// `ranking_key` that it has not given yet.
template <class NextKey>
FERRY_HOST_DEVICE void choose_code(tile_format format, NextKey&& next_key, tile_header& header) {
  // The bits that each code saves against escaping every value with a codeword of 8 bits.
  unsigned saved[prefix_codes]{};
  for (unsigned rank = 0; rank < ranked_exponents; ++rank) {
    const unsigned key = next_key();
    header.exponents[rank] = static_cast<std::uint8_t>(key);
    for (unsigned code = 0; code < prefix_codes; ++code) {
      const unsigned bits = codeword_bits(code, rank);
      saved[code] += bits == 0 ? 0 : (key >> 8U) * (8 + format.exponent_bits - bits);
    }
  }
  unsigned best = 0;
  for (unsigned code = 0; code < prefix_codes; ++code) {
    const unsigned candidate = saved[code] * prefix_codes + code;
    best = candidate > best ? candidate : best;
  }
  header.code = static_cast<std::uint8_t>(best % prefix_codes);
}

/// The entries of a table that one of `threads` fills. The number of threads is a power of two.
struct table_share {
  unsigned thread = 0;
  unsigned threads = 1;

  template <class Fill>
  FERRY_HOST_DEVICE void for_each(unsigned first, unsigned count, Fill&& fill) const {
    for (unsigned at = first + ((thread - first) & (threads - 1)); at < first + count;
         at += threads) {
      fill(at);
    }
  }
};

/// For each top byte, its symbol in the low 16 bits, and above them the symbol's length.
struct encoder_table {
  FERRY_HOST_DEVICE void fill(const tile_header& header, tile_format format, table_share share) {
    const unsigned escape_bits = codeword_bits(header.code, escape_rank);
    share.for_each(0, 256, [&](unsigned byte) {
      entries[byte] = (escape_bits + 8) << 16U | ((1U << escape_bits) - 1) << 8U | byte;
    });
    const unsigned extra = format.extra_bits();
    // Codewords are canonical: padded to 8 bits, each starts where the one before it ends.
    for (unsigned rank = 0, start = 0; rank < ranked_exponents; ++rank) {
      if (const unsigned bits = codeword_bits(header.code, rank); bits != 0) {
        const unsigned first = unsigned{header.exponents[rank]} << extra;
        share.for_each(first, 1U << extra, [&](unsigned byte) {
          entries[byte] = (bits + extra) << 16U | start >> (8 - bits) << extra | (byte - first);
        });
        start += 256U >> bits;
      }
    }
  }

  [[nodiscard]] FERRY_HOST_DEVICE unsigned bits_for(unsigned byte) const {
    return entries[byte] >> 16U;
  }

  std::uint32_t entries[256];
};

/// Appends symbols to one stream.
class stream_writer {
 public:
  stream_writer() = default;
  FERRY_HOST_DEVICE explicit stream_writer(std::uint32_t* words) : next_(words) {}

  /// Two symbols fit in a word, so they need only one check for a full one.
  FERRY_HOST_DEVICE void write_pair(const encoder_table& table, unsigned first, unsigned second) {
    append(table.entries[first]);
    append(table.entries[second]);
    if (bits_ >= 32) {
      bits_ -= 32;
      *next_++ = static_cast<std::uint32_t>(pending_ >> bits_);
    }
  }

  /// Writes the last word, and returns the end of the stream.
  FERRY_HOST_DEVICE std::uint32_t* finish() {
    if (bits_ != 0) {
      *next_++ = static_cast<std::uint32_t>(pending_ << (32 - bits_));
    }
    return next_;
  }

 private:
  FERRY_HOST_DEVICE void append(std::uint32_t entry) {
    pending_ = pending_ << (entry >> 16U) | (entry & 0xFFFFU);
    bits_ += entry >> 16U;
  }

  std::uint64_t pending_ = 0;
  unsigned bits_ = 0;
  std::uint32_t* next_ = nullptr;
};

/// For the first 8 bits of a symbol: its length in the low byte, and in the high byte the number
/// that turns the symbol into the top byte when added to it.
struct decoder_table {
  FERRY_HOST_DEVICE void fill(const tile_header& header, tile_format format, table_share share) {
    for (unsigned rank = 0, start = 0; rank <= escape_rank; ++rank) {
      if (const unsigned bits = codeword_bits(header.code, rank); bits != 0) {
        const unsigned extra = rank == escape_rank ? 8 : format.extra_bits();
        const unsigned exponent = rank == escape_rank ? 0U : header.exponents[rank];
        const unsigned bias = (exponent - (start >> (8 - bits))) << extra;
        share.for_each(start, 256U >> bits, [&](unsigned prefix) {
          entries[prefix] = static_cast<std::uint16_t>(bias << 8U | (bits + extra));
        });
        start += 256U >> bits;
      }
    }
  }

  /// Decodes the two symbols at bit `position` of `words` into the two low bytes of the result, and
  /// moves `position` past them. It reads one word ahead, which is why a tile has a spare one.
  FERRY_HOST_DEVICE unsigned read_pair(const std::uint32_t* words, unsigned& position) const {
    const std::uint64_t both =
        std::uint64_t{words[position / 32]} << 32U | words[position / 32 + 1];
    auto window = static_cast<std::uint32_t>(both << position % 32 >> 32U);
    unsigned pair = 0;
    for (unsigned shift = 0; shift < 16; shift += 8) {
      const unsigned entry = entries[window >> 24U];
      const unsigned bits = entry & 31U;
      pair |= (((window >> (32 - bits)) + (entry >> 8U)) & 255U) << shift;
      window <<= bits;
      position += bits;
    }
    return pair;
  }

  std::uint16_t entries[256];
};

}  // namespace ferry::detail
