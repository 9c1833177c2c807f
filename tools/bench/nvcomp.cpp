#include "bench/nvcomp.hpp"

#include "backend/backend.hpp"
#include "bench/loaded_library.hpp"
#include "machine/machine.hpp"
#include "system/byte_size.hpp"

#include <ferry/batch.hpp>
#include <ferry/copy.hpp>

#include <algorithm>
#include <array>

namespace ferry::tools {
namespace {

const loaded_library& nvcomp() {
  static const loaded_library loaded("libnvcomp.so.6");
  return loaded;
}

/// With smaller chunks, nvCOMP's headers cost it some of its ratio.
constexpr std::size_t ans_chunk_bytes = 256 * detail::kib;
constexpr std::size_t ans_alignment = 16;

/// The options of both compression and decompression. Zeros choose the defaults.
struct ans_options {
  int variant = 0;
  int data_type = 0;
  std::array<char, 56> others{};
};

int ans_type_of(dtype type) {
  switch (type) {
    case dtype::float8_e4m3fn: return 9;
    case dtype::bfloat16:
    case dtype::float16: return 10;
    case dtype::float32: return 11;
    default: return 0;
  }
}

template <class T>
device_array<T> uploaded(const std::vector<T>& values) {
  device_array<T> there(values.size());
  copy(values, there);
  return there;
}

/// The address of each of `count` chunks, whose offsets come from `offset_of`.
template <class OffsetOf>
device_array<const std::byte*> addresses(const std::byte* first, std::size_t count,
                                         OffsetOf&& offset_of) {
  std::vector<const std::byte*> all(count);
  for (std::size_t chunk = 0; chunk < count; ++chunk) {
    all[chunk] = first + offset_of(chunk);
  }
  return uploaded(all);
}

}  // namespace

std::string nvcomp_array::skipped() {
  if (on_host_backend()) {
    return "needs a GPU";
  }
  return nvcomp().found() ? "" : "nvCOMP 6 is not on the library path";
}

nvcomp_array::nvcomp_array(std::span<const std::byte> values, dtype type, std::byte* dst)
    : type_(ans_type_of(type)) {
  const ans_options options{.data_type = type_};
  const std::size_t chunks = detail::divide_up(values.size(), ans_chunk_bytes);
  const auto value_offset = [](std::size_t chunk) { return chunk * ans_chunk_bytes; };
  std::vector sizes(chunks, ans_chunk_bytes);
  sizes.back() = values.size() - value_offset(chunks - 1);
  value_sizes_ = uploaded(sizes);
  values_ = addresses(values.data(), chunks, value_offset);
  stored_sizes_ = device_array<std::size_t>(chunks);
  decoded_sizes_ = device_array<std::size_t>(chunks);
  statuses_ = device_array<int>(chunks);

  std::size_t room = 0;
  std::size_t to_encode = 0;
  std::size_t to_decode = 0;
  nvcomp().call("nvcompBatchedANSCompressGetMaxOutputChunkSize", ans_chunk_bytes, options, &room);
  nvcomp().call("nvcompBatchedANSCompressGetTempSize", chunks, ans_chunk_bytes, options, &to_encode,
                values.size(), coder_.get());
  nvcomp().call("nvcompBatchedANSDecompressGetTempSize", chunks, ans_chunk_bytes, options,
                &to_decode, values.size(), coder_.get());
  room = detail::round_up(room, ans_alignment);
  scratch_ = device_array<std::byte>(std::max(to_encode, to_decode));
  const device_array<std::byte> spread(chunks * room);
  stored_ = addresses(spread.data(), chunks, [&](std::size_t chunk) { return chunk * room; });
  nvcomp().call("nvcompBatchedANSCompressAsync", values_.data(), value_sizes_.data(),
                ans_chunk_bytes, chunks, scratch_.data(), scratch_.size(), stored_.data(),
                stored_sizes_.data(), options, statuses_.data(), coder_.get());
  coder_.synchronize();

  copy(stored_sizes_, sizes);
  for (const std::size_t size : sizes) {
    offsets_.push_back(offsets_.back() + detail::round_up(size, ans_alignment));
  }
  on_host_ = pinned_array<std::byte>(stored_bytes());
  on_gpu_ = device_array<std::byte>(stored_bytes());
  batch packing;
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    packing.add_bytes(spread.data() + chunk * room, on_host_.data() + offsets_[chunk],
                      sizes[chunk]);
  }
  copy(packing);
  stored_ = addresses(on_gpu_.data(), chunks, [&](std::size_t chunk) { return offsets_[chunk]; });
  values_ = addresses(dst, chunks, value_offset);
}

void nvcomp_array::upload(std::size_t step) {
  const std::size_t each = detail::divide_up(step, ans_chunk_bytes);
  for (std::size_t first = 0; first < stored_.size(); first += each) {
    const std::size_t end = std::min(first + each, stored_.size());
    detail::active_backend().copy(on_host_.data() + offsets_[first],
                                  on_gpu_.data() + offsets_[first], offsets_[end] - offsets_[first],
                                  link_);
    arrived_.record(link_);
    coder_.wait(arrived_);
    queue_decoding(first, end - first);
  }
  coder_.synchronize();
}

void nvcomp_array::decode(std::size_t step) {
  const std::size_t each = detail::divide_up(step, ans_chunk_bytes);
  for (std::size_t first = 0; first < stored_.size(); first += each) {
    queue_decoding(first, std::min(each, stored_.size() - first));
  }
  coder_.synchronize();
}

void nvcomp_array::queue_decoding(std::size_t first_chunk, std::size_t chunks) {
  nvcomp().call("nvcompBatchedANSDecompressAsync", stored_.data() + first_chunk,
                stored_sizes_.data() + first_chunk, value_sizes_.data() + first_chunk,
                decoded_sizes_.data() + first_chunk, chunks, scratch_.data(), scratch_.size(),
                values_.data() + first_chunk, ans_options{.data_type = type_},
                statuses_.data() + first_chunk, coder_.get());
}

}  // namespace ferry::tools
