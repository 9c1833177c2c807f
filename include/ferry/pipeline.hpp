#pragma once

#include <ferry/as_view.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/space.hpp>
#include <ferry/stream.hpp>
#include <ferry/view.hpp>

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

namespace ferry {

/// The part of the first axis that one call of a pipeline's callable covers.
struct chunk {
  /// The row of the whole arrays at which the output views start.
  std::ptrdiff_t offset = 0;
  /// The number of rows in each output view.
  std::ptrdiff_t rows = 0;

  /// The extra rows at the start of each input view: the halo, or fewer at the array's start. Row
  /// `i` of an output view lines up with row `halo_before + i` of an input view.
  std::ptrdiff_t halo_before = 0;
  /// The extra rows at the end of each input view: the halo, or fewer at the array's end.
  std::ptrdiff_t halo_after = 0;
  /// Where to queue the work. Every chunk gets the same stream, in order.
  cudaStream_t stream = nullptr;
};

/// The halo, memory limit and progress callback of a `pipeline`.
struct pipeline_options {
  /// The number of neighbouring rows, on each side of a chunk, that the inputs also get. A stencil
  /// needs as many as it reads.
  std::ptrdiff_t halo = 0;
  /// The most bytes of GPU memory for chunks. By default, three quarters of what is free.
  std::optional<std::size_t> device_memory_limit = std::nullopt;

  /// Called on the caller's thread with the rows that have reached the outputs, and their total.
  /// Returning false cancels the chunks that have not started.
  std::function<bool(std::ptrdiff_t done, std::ptrdiff_t total)> progress = nullptr;
};

namespace detail {

template <class... Views>
struct input_list {
  std::tuple<Views...> views;
};

template <class... Views>
struct output_list {
  std::tuple<Views...> views;
};

/// Gets the chunk's buffers, inputs first.
using chunk_function = std::function<void(const chunk&, std::span<std::byte* const>)>;

FERRY_API std::ptrdiff_t pipeline(std::span<const layout> inputs, std::span<const layout> outputs,
                                  const chunk_function& work, const pipeline_options& options,
                                  cudaStream_t stream);

template <class T, int Rank, class Space>
view<T, Rank, device_space> chunk_view(const view<T, Rank, Space>& whole, std::byte* buffer,
                                       std::ptrdiff_t rows) {
  dims<Rank> extents = whole.extents();
  extents[0] = rows;
  return {reinterpret_cast<T*>(buffer), extents};
}

template <class... Views>
auto layouts_of(const std::tuple<Views...>& views) {
  return std::apply(
      [](const Views&... each) { return std::array<layout, sizeof...(Views)>{layout_of(each)...}; },
      views);
}

}  // namespace detail

/// Lists the arrays that a `pipeline` reads. Each is anything that `as_view` takes, in any memory
/// and with any strides. They are borrowed, so they must outlive the pipeline's call.
template <detail::viewable... Arrays>
  requires((detail::view_of<Arrays>::rank > 0) && ...)
[[nodiscard]] auto inputs(Arrays&&... arrays) {
  return detail::input_list<
      view<const typename detail::view_of<Arrays>::value_type, detail::view_of<Arrays>::rank>...>{
      {as_view(arrays)...}};
}

/// Lists the arrays that a `pipeline` writes. They are borrowed, as those of `inputs` are.
template <detail::viewable... Arrays>
  requires((detail::view_of<Arrays>::rank > 0 &&
            !std::is_const_v<typename detail::view_of<Arrays>::element_type>) &&
           ...)
[[nodiscard]] auto outputs(Arrays&&... arrays) {
  return detail::output_list<detail::view_of<Arrays>...>{{as_view(arrays)...}};
}

/// Streams arrays through the GPU of `stream` in chunks, overlapping upload, compute and download.
///
/// It starts after the work queued on `stream`, and is complete on return. The arrays are split
/// along their first axis, which must be equally long in all of them. They may be larger than the
/// GPU's memory.
///
/// @param in The arrays to read, from `inputs`.
/// @param out The arrays to write, from `outputs`. An output may be an input itself, unless there
///        is a halo.
/// @param work Called on the caller's thread as `work(chunk, input views..., output views...)`. It
///        gets dense device views, and must queue work on `chunk.stream` that writes every element
///        of the outputs. Later chunks reuse the views' memory.
/// @param stream The stream whose earlier work comes first. It must not be in a graph capture.
/// @param options The halo, the memory limit and a progress callback.
/// @returns The number of leading rows that reached the outputs: all, unless `progress` cancelled.
/// @throws invalid_argument for unequal lengths, overlaps, a negative halo or too small a memory
///         limit; nothing is written.
/// @throws out_of_memory if the GPU has no room for one row of every array.
/// @note An exception from `work` reaches the caller once the work in flight has ended.
template <class... In, class... Out, class Work>
  requires(sizeof...(In) + sizeof...(Out) > 0)
std::ptrdiff_t pipeline(const detail::input_list<In...>& in, const detail::output_list<Out...>& out,
                        Work&& work, stream_ref stream, const pipeline_options& options = {}) {
  const auto typed = [&](const chunk& part, std::span<std::byte* const> buffers) {
    [&]<std::size_t... I, std::size_t... O>(std::index_sequence<I...>, std::index_sequence<O...>) {
      work(part,
           detail::chunk_view(std::get<I>(in.views), buffers[I],
                              part.halo_before + part.rows + part.halo_after)...,
           detail::chunk_view(std::get<O>(out.views), buffers[sizeof...(In) + O], part.rows)...);
    }(std::index_sequence_for<In...>(), std::index_sequence_for<Out...>());
  };
  return detail::pipeline(detail::layouts_of(in.views), detail::layouts_of(out.views), typed,
                          options, stream.get());
}

/// Runs a pipeline on the current GPU, after the work queued on the default stream.
template <class... In, class... Out, class Work,
          detail::stream_zero Zero = detail::callers_stream_zero>
std::ptrdiff_t pipeline(const detail::input_list<In...>& in, const detail::output_list<Out...>& out,
                        Work&& work, const pipeline_options& options = {}) {
  return ferry::pipeline(in, out, std::forward<Work>(work), stream_ref(nullptr, Zero), options);
}

}  // namespace ferry
