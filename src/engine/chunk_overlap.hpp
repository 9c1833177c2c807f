#pragma once

#include "backend/backend.hpp"
#include "engine/slot_tasks.hpp"

#include <functional>

namespace ferry::detail {

/// The two stages that each chunk of a compressed copy goes through. Each queues its work for one
/// chunk on the stream that it is given. Chunk `n` uses slot `n % slots` of some scratch memory.
struct chunk_stages {
  using stage = std::function<void(std::size_t chunk, cudaStream_t stream)>;

  /// Up, a chunk is transferred and then coded. Down, it is the other way round.
  direction way;
  std::size_t chunks;
  std::size_t slots;
  stage code;
  stage transfer;
  /// Whether the second stage may be queued only once the first has ended.
  bool second_needs_result = false;
};

/// Queues all the chunks in the order of `stream`, which must be one of the current device. With
/// more than one slot, transfers run on a stream of their own, beside the coding.
void queue_chunks(const chunk_stages& stages, backend& gpu, cudaStream_t stream);

}  // namespace ferry::detail
