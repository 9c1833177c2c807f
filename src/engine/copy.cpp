// The public copy calls: describe, check, run.
#include "engine/execute.hpp"
#include "engine/log.hpp"
#include "engine/tuning.hpp"
#include "engine/typed_batch.hpp"
#include "memory/locator.hpp"
#include "memory/registrations.hpp"
#include "plan/clashes.hpp"
#include "plan/describe.hpp"

#include <ferry/batch.hpp>
#include <ferry/copy.hpp>
#include <ferry/error.hpp>

namespace ferry {
namespace detail {
namespace {

template <class Run>
transfer as_one_copy(cudaStream_t stream, completion until, Run&& run) {
  operation call(stream, until);
  call.refuse_capture_if_waiting();
  run(call);
  return call.finish();
}

transfer run_pieces(piece_range pieces, cudaStream_t stream, completion until) {
  return as_one_copy(stream, until, [&](operation& call) { execute(pieces, call); });
}

/// A small copy that waits anyway needs nothing but the driver, whatever the memory. After an idle
/// spell every line of code is a cache miss, and finding out more would cost a third of the copy.
bool try_unexamined(const void* src, void* dst, std::size_t bytes, cudaStream_t stream,
                    completion until) {
  const auto from = reinterpret_cast<std::uintptr_t>(src);
  const auto to = reinterpret_cast<std::uintptr_t>(dst);
  if (until != completion::everything || stream != cudaStreamLegacy || bytes == 0 ||
      bytes >= static_cast<std::size_t>(current_tuning().smallest_staged) || from == 0 || to == 0 ||
      (from > to ? from - to : to - from) < bytes) {
    return false;
  }
  backend& gpu = active_backend();
  return gpu.device_count() == 1 && !logging() && !any_registered_read_only() &&
         gpu.try_copy_and_wait(src, dst, bytes);
}

transfer run_piece(const piece& part, cudaStream_t stream, completion until) {
  if (part.bytes == 0) {
    return run_pieces({}, stream, until);
  }
  require_no_clash(part);
  return run_pieces(part, stream, until);
}

}  // namespace

transfer copy(const operand& src, const operand& dst, cudaStream_t stream, completion until) {
  if (const std::optional<piece> dense = describe_if_dense(src, dst)) {
    return copy_bytes(dense->src, dense->dst, static_cast<std::size_t>(dense->bytes), stream,
                      until);
  }
  if (src.stored != nullptr) {
    typed_batch pair;
    pair.add(src, dst);
    return pair.run(stream, until);
  }
  if (src.array != nullptr || dst.array != nullptr) {
    return as_one_copy(stream, until, [&](operation& call) { copy_with_array(src, dst, call); });
  }
  copy_list list;
  if (const std::optional<series> blocks = describe_or_defer(src, dst, list)) {
    return run_pieces(*blocks, stream, until);
  }
  require_no_clash(list);
  require_whole_arrays(src, dst);
  return run_pieces(list.pieces(), stream, until);
}

void start_copy(const operand& src, const operand& dst, cudaStream_t stream) {
  copy_list list;
  describe(src, dst, list);
  operation call(stream, completion::nothing);
  execute(list.pieces(), call);
  call.leave_running();
}

transfer copy_bytes(const void* src, void* dst, std::size_t bytes, cudaStream_t stream,
                    completion until) {
  if (try_unexamined(src, dst, bytes, stream, until)) {
    return {};
  }
  return run_piece(describe_bytes(src, dst, bytes), stream, until);
}

transfer copy(const batch& pieces, cudaStream_t stream, completion until) {
  if (pieces.list_ == nullptr) {
    return run_pieces({}, stream, until);
  }
  return pieces.list_->run(stream, until);
}

}  // namespace detail

batch::batch() noexcept = default;
batch::batch(batch&& other) noexcept = default;
batch& batch::operator=(batch&& other) noexcept = default;
batch::~batch() = default;

void batch::add_bytes(const void* src, void* dst, std::size_t bytes) {
  if (const detail::piece part = detail::describe_bytes(src, dst, bytes); part.bytes != 0) {
    list().plain().add(part);
  }
}

void batch::add_operands(const detail::operand& src, const detail::operand& dst) {
  list().add(src, dst);
}

detail::typed_batch& batch::list() {
  if (list_ == nullptr) {
    list_ = std::make_unique<detail::typed_batch>();
  }
  return *list_;
}

}  // namespace ferry
