#pragma once

#include "engine/feeder.hpp"
#include "engine/packer.hpp"
#include "engine/stream_order.hpp"
#include "plan/copy_plan.hpp"
#include "system/worker_pool.hpp"

namespace ferry::detail {

/// The jobs that an asynchronous copy has left to feeders, and the plan that they keep alive.
struct feeder_jobs {
  std::shared_ptr<const copy_plan> plan;
  std::vector<std::shared_ptr<feeder_job>>& started;
};

/// The compressed arrays of one run of a plan, and their contents as they were when it began. Keep
/// it until the run has ended.
///
/// The executor knows only this interface, so that `ferry run` links none of the code behind it.
class compressed_access {
 public:
  virtual ~compressed_access() = default;

  /// A packer that decodes the positions in `map` on the CPU.
  [[nodiscard]] virtual std::unique_ptr<host_packer> packer(pack_map map) const = 0;

  // These run the steps of the routes with their names. Without `jobs`, a step that needs the CPU
  // holds its caller.
  virtual void decode(const copy_step& step, stream_order& order, const feeder_jobs* jobs) = 0;
  virtual void encode(const copy_step& step, stream_order& order) = 0;
  virtual void encode_on_cpu(const copy_step& step, const host_packer& source,
                             worker_pool& workers) = 0;

  /// Says that the run has ended, which frees the memory that only it needed. Any threads may call
  /// it, any number of times.
  virtual void finish() noexcept = 0;
};

/// Null for a plan without compressed arrays. It makes the stream follow the copies that are still
/// writing the sources. The plan must live until its steps have been started.
///
/// @throws invalid_argument for a source that was never written, or a destination that a graph
///         reads.
[[nodiscard]] std::unique_ptr<compressed_access> open_compressed(const copy_plan& plan,
                                                                 stream_order& order);

}  // namespace ferry::detail
