#include "codec/cpu_codec.hpp"

#include "codec/prefix_code.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>

// The arrays here are left uninitialised, since clearing them would take as long as using them.
namespace ferry::detail {
namespace {

/// Byte `n` of each rotated value is in plane `n`.
using byte_planes = std::array<std::array<std::uint8_t, values_per_tile>, 4>;

template <class Use>
void with_value_type(tile_format format, Use&& use) {
  switch (format.value_bytes) {
    case 1: use(std::uint8_t{}); break;
    case 2: use(std::uint16_t{}); break;
    default: use(std::uint32_t{}); break;
  }
}

template <class Value>
void split_values(std::span<const std::byte> values, byte_planes& planes) {
  const std::size_t count = values.size() / sizeof(Value);
  for (std::size_t index = 0; index < count; ++index) {
    Value value;
    std::memcpy(&value, values.data() + index * sizeof(Value), sizeof(Value));
    for (std::size_t plane = 0; plane < sizeof(Value); ++plane) {
      planes[plane][index] = static_cast<std::uint8_t>(std::rotl(value, 1) >> (8 * plane));
    }
  }
  for (auto& plane : planes) {
    std::fill_n(plane.data() + count, (0 - count) % values_per_group, 0);
  }
}

template <class Value>
void join_values(const std::uint8_t* top_bytes, const std::byte* planes, std::size_t plane_bytes,
                 std::span<std::byte> values) {
  const std::size_t count = values.size() / sizeof(Value);
  for (std::size_t index = 0; index < count; ++index) {
    unsigned rotated = top_bytes[index];
    for (std::size_t plane = sizeof(Value) - 1; plane-- > 0;) {
      rotated = rotated << 8U | std::to_integer<unsigned>(planes[plane * plane_bytes + index]);
    }
    const Value value = std::rotr(static_cast<Value>(rotated), 1);
    std::memcpy(values.data() + index * sizeof(Value), &value, sizeof(Value));
  }
}

tile_header header_for(tile_format format, std::span<const std::uint8_t> top_bytes) {
  // Neighbours often have one exponent, and would wait for each other in a single histogram.
  constexpr std::size_t histograms = 4;
  std::uint16_t counts[histograms][256]{};
  for (std::size_t first = 0; first < top_bytes.size(); first += histograms) {
    for (std::size_t each = 0; each < histograms; ++each) {
      ++counts[each][top_bytes.data()[first + each]];
    }
  }
  std::array<unsigned, 256> totals{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    for (const auto& histogram : counts) {
      totals[byte >> format.extra_bits()] += histogram[byte];
    }
  }
  const std::span keys(totals.data(), 1U << format.exponent_bits);
  for (unsigned exponent = 0; exponent < keys.size(); ++exponent) {
    keys[exponent] = ranking_key(keys[exponent], exponent);
  }
  std::ranges::nth_element(keys, keys.begin() + ranked_exponents, std::greater());
  std::ranges::sort(keys.first(ranked_exponents), std::greater());
  tile_header header{};
  choose_code(format, [next = keys.begin()]() mutable { return *next++; }, header);
  return header;
}

/// Returns the stored size, and writes nothing if the tile does not shrink.
unsigned write_coded(tile_format format, std::span<const std::byte> values, std::byte* stored) {
  const auto bytes = static_cast<unsigned>(values.size());
  const unsigned groups = format.groups_in(bytes);
  byte_planes planes;
  with_value_type(format, [&]<class Value>(Value) { split_values<Value>(values, planes); });
  const std::uint8_t* top_bytes = planes[format.value_bytes - 1U].data();
  tile_header header = header_for(format, {top_bytes, groups * values_per_group});
  encoder_table table;
  table.fill(header, format, {});

  std::uint32_t streams[streams_per_tile][max_stream_words];
  unsigned words = 0;
  for (unsigned stream = 0; stream < streams_per_tile; ++stream) {
    stream_writer writer(streams[stream]);
    for (unsigned group = stream; group < groups; group += streams_per_tile) {
      const std::uint8_t* next = top_bytes + group * values_per_group;
      for (unsigned pair = 0; pair < values_per_group; pair += 2) {
        writer.write_pair(table, next[pair], next[pair + 1]);
      }
    }
    words += header.stream_words[stream] =
        static_cast<std::uint8_t>(writer.finish() - streams[stream]);
  }
  const unsigned size = format.stored_size(bytes, words);
  if (size == padded(bytes)) {
    return size;
  }
  std::byte* next = stored;
  const auto append = [&next](const void* data, std::size_t count) {
    next = std::copy_n(static_cast<const std::byte*>(data), count, next);
  };
  const auto pad_to = [&](unsigned offset) {
    next = std::fill_n(next, stored + offset - next, std::byte{0});
  };
  append(&header, sizeof(header));
  for (unsigned stream = 0; stream < streams_per_tile; ++stream) {
    append(streams[stream], header.stream_words[stream] * sizeof(std::uint32_t));
  }
  pad_to(tile_format::planes_offset(words));
  for (unsigned plane = 0; plane + 1 < format.value_bytes; ++plane) {
    append(planes[plane].data(), groups * values_per_group);
  }
  pad_to(size);
  return size;
}

}  // namespace

unsigned encode_tile(tile_format format, std::span<const std::byte> values, std::byte* stored) {
  const unsigned uncoded = padded(static_cast<unsigned>(values.size()));
  const unsigned size = format.exponent_bits == 0 ? uncoded : write_coded(format, values, stored);
  if (size == uncoded) {
    std::fill(std::ranges::copy(values, stored).out, stored + size, std::byte{0});
  }
  return size;
}

void decode_tile(tile_format format, std::span<const std::byte> stored,
                 std::span<std::byte> values) {
  if (stored.size() == padded(values.size())) {
    std::ranges::copy(stored.first(values.size()), values.data());
    return;
  }
  tile_header header;
  std::memcpy(&header, stored.data(), sizeof(header));
  decoder_table table;
  table.fill(header, format, {});
  unsigned positions[streams_per_tile];
  unsigned word_count = 0;
  for (unsigned stream = 0; stream < streams_per_tile; ++stream) {
    positions[stream] = 32 * word_count;
    word_count += header.stream_words[stream];
  }
  if (format.stored_size(static_cast<unsigned>(values.size()), word_count) != stored.size()) {
    return;
  }
  std::uint32_t words[max_words_read];
  std::memcpy(words, stored.data() + sizeof(header), (word_count + 1) * sizeof(std::uint32_t));

  // Going from stream to stream lets the CPU overlap their chains of dependent loads.
  const unsigned groups = format.groups_in(static_cast<unsigned>(values.size()));
  std::uint16_t pairs[values_per_tile / 2];
  for (unsigned group = 0; group < groups; ++group) {
    unsigned position = positions[group % streams_per_tile];
    for (unsigned pair = 0; pair < values_per_group / 2; ++pair) {
      pairs[group * values_per_group / 2 + pair] =
          static_cast<std::uint16_t>(table.read_pair(words, position));
    }
    positions[group % streams_per_tile] = position;
  }
  static_assert(std::endian::native == std::endian::little, "as every CUDA host is");
  with_value_type(format, [&]<class Value>(Value) {
    join_values<Value>(reinterpret_cast<const std::uint8_t*>(pairs),
                       stored.data() + tile_format::planes_offset(word_count),
                       groups * values_per_group, values);
  });
}

}  // namespace ferry::detail
