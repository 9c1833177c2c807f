#pragma once

#include <ferry/copy.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/stream.hpp>
#include <ferry/transfer.hpp>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace ferry {

class batch;

namespace detail {
class copy_description;
FERRY_API transfer copy(const batch& pieces, cudaStream_t stream, completion until);
}  // namespace detail

/// Many copies to run as one, in no order among themselves. It holds addresses, not data, so it
/// can be run again, and destroyed as soon as the call that runs it returns.
class FERRY_API batch {
 public:
  batch() noexcept;
  batch(batch&& other) noexcept;
  batch& operator=(batch&& other) noexcept;
  ~batch();

  /// Adds any pair that `copy` takes, except a CUDA array or a temporary that owns its elements.
  ///
  /// @throws invalid_argument as `copy` does; the batch is then unchanged.
  template <class Src, class Dst>
    requires(detail::writable_from<Dst, const std::remove_reference_t<Src>> &&
             detail::outlives_call<Src> && detail::outlives_call<Dst>)
  void add(Src&& src, Dst&& dst) {
    add_operands(detail::holder_for<const std::remove_reference_t<Src>>(src).get(),
                 detail::holder_for<Dst>(dst).get());
  }

  void add_bytes(const void* src, void* dst, std::size_t bytes);

 private:
  friend transfer detail::copy(const batch&, cudaStream_t, detail::completion);

  void add_operands(const detail::operand& src, const detail::operand& dst);
  detail::copy_description& description();

  std::unique_ptr<detail::copy_description> description_;
};

/// Runs a batch, under the rules of the `copy` of two arrays.
///
/// @throws invalid_argument if a destination overlaps another piece; nothing is written.
template <detail::stream_zero Zero = detail::callers_stream_zero>
void copy(const batch& pieces) {
  detail::copy(pieces, stream_ref(nullptr, Zero).get(), detail::completion::everything);
}

inline void copy(const batch& pieces, stream_ref stream) {
  detail::copy(pieces, stream.get(), detail::completion::host_memory);
}

[[nodiscard]] inline transfer copy_async(const batch& pieces, stream_ref stream = {nullptr}) {
  return detail::copy(pieces, stream.get(), detail::completion::nothing);
}

}  // namespace ferry
