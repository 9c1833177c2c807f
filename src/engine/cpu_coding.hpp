#pragma once

#include "engine/compressed_source.hpp"
#include "engine/packer.hpp"
#include "plan/coded_chunks.hpp"
#include "system/worker_pool.hpp"

// Copies between compressed arrays and the host, which the workers code.
namespace ferry::detail {

/// A packer for the positions in `map`. The sources must outlive it.
[[nodiscard]] std::unique_ptr<host_packer> decoding_packer(
    pack_map map, std::span<const compressed_source> sources);

/// Writes all of `log` from the dense sequence of `source`, and completes it.
void encode_on_workers(const host_packer& source, const coded_chunks& parts, tile_log& log,
                       worker_pool& workers);

}  // namespace ferry::detail
