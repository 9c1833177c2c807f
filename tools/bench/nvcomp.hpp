#pragma once

#include <ferry/array.hpp>
#include <ferry/dtype.hpp>
#include <ferry/event.hpp>
#include <ferry/stream.hpp>

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

/// Values that nvCOMP's ANS has compressed into pinned memory, as a baseline. nvCOMP is loaded at
/// run time, so that ferry builds and starts without it.
class nvcomp_array {
 public:
  /// The reason why nvCOMP cannot be used. Empty if it can.
  [[nodiscard]] static std::string skipped();

  /// Compresses device memory. Its other calls restore the values to `dst`, on the same GPU.
  nvcomp_array(std::span<const std::byte> values, dtype type, std::byte* dst);

  [[nodiscard]] std::size_t stored_bytes() const noexcept { return offsets_.back(); }

  /// Decodes each `step` of original bytes while the next crosses the link. It waits for its work.
  void upload(std::size_t step);

  /// Decodes what the last upload left on the GPU, `step` bytes to a launch, and waits.
  void decode(std::size_t step);

 private:
  void queue_decoding(std::size_t first_chunk, std::size_t chunks);

  int type_;
  /// Where each chunk starts among the stored bytes, and where the last one ends.
  std::vector<std::size_t> offsets_{0};
  pinned_array<std::byte> on_host_;
  device_array<std::byte> on_gpu_;
  device_array<std::byte> scratch_;
  // The arguments of nvCOMP, with one entry for each chunk.
  device_array<const std::byte*> stored_;
  device_array<std::size_t> stored_sizes_;
  device_array<const std::byte*> values_;
  device_array<std::size_t> value_sizes_;
  device_array<std::size_t> decoded_sizes_;
  device_array<int> statuses_;
  stream link_;
  stream coder_;
  event arrived_;
};

}  // namespace ferry::tools
