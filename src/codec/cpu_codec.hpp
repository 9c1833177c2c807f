#pragma once

#include "codec/tile_format.hpp"

#include <span>

// The codec on the CPU. It writes the same bytes as the kernels do. No argument needs alignment.
namespace ferry::detail {

/// Encodes the values of one tile, and returns the stored size, which is at most their padded size.
unsigned encode_tile(tile_format format, std::span<const std::byte> values, std::byte* stored);

/// Decodes one tile. The format must be able to take these sizes. Stored bytes that `encode_tile`
/// did not write give unspecified values.
void decode_tile(tile_format format, std::span<const std::byte> stored,
                 std::span<std::byte> values);

}  // namespace ferry::detail
