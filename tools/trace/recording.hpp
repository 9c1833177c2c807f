#pragma once

#include <array>
#include <cstdint>

// What a traced process records. It lies in a mapped file of fixed size, so it survives a crash or
// a kill. Only the tracer and the command of one build share it, so its layout may change freely.
namespace ferry::tools {

/// Names the folder in which each process makes its file.
inline constexpr const char* recording_variable = "FERRY_INTERNAL_RECORDINGS";
inline constexpr const char* timeline_variable = "FERRY_INTERNAL_TIMELINE";
inline constexpr const char* cupti_variable = "FERRY_INTERNAL_CUPTI";
inline constexpr const char* trace_library = "libferry-trace.so";

template <class T, std::size_t Capacity>
struct bounded_list {
  std::uint64_t count;
  std::array<T, Capacity> items;

  [[nodiscard]] bool full() const noexcept { return count >= Capacity; }
  [[nodiscard]] const T* begin() const noexcept { return items.data(); }
  [[nodiscard]] const T* end() const noexcept { return begin() + (full() ? Capacity : count); }

  /// Returns the item's index. The list must not be full.
  std::uint16_t push(const T& item) noexcept {
    items[count] = item;
    return static_cast<std::uint16_t>(count++);
  }
};

struct recording {
  using text = std::array<char, 512>;

  struct frame {
    std::uint64_t offset;
    std::uint16_t module;
  };

  /// Site 0 is unknown, and takes the calls for which there is no room.
  struct site {
    /// The innermost stack frames outside CUDA's shared libraries.
    bounded_list<frame, 10> frames;
    text python_line;
    /// Small calls are told apart by their native frames alone, so `python_line` is then only that
    /// of the first such call.
    bool first_line_only;
  };

  enum class call : unsigned char { copy, pin, allocate };
  enum class direction : unsigned char { none, up, down, device, host };
  enum class memory : unsigned char { none, pageable, pinned, device, other };

  struct group_key {
    std::uint16_t site = 0;
    call kind = call::copy;
    direction way = direction::none;
    memory host_memory = memory::none;
    bool asynchronous = false;
    bool untouched = false;
    /// The `std::bit_width` of the copy's size and of a row's. The row's is 0 if rows have no gaps.
    unsigned char size_class = 0, row_class = 0;

    friend auto operator<=>(const group_key&, const group_key&) = default;
  };

  struct group {
    group_key key;
    std::uint64_t count, bytes, nanoseconds;
    std::uint64_t gpu_count, gpu_nanoseconds;
    std::uint64_t releases, repeats, unused_bytes;
  };

  struct event {
    enum class kind : unsigned char { call, release, gpu_copy };

    std::uint64_t begin, end, bytes;
    /// A thread, or the stream of a copy on the GPU.
    std::uint32_t track;
    /// Of a call or a release.
    std::uint16_t group;
    kind is;
    direction way;
  };

  std::int64_t process;
  text program;
  /// Why the process is not traced, if it is not.
  text problem;
  /// If false, no disk space was reserved for `events`, which must then stay empty.
  bool has_timeline;
  std::uint64_t dropped_events, dropped_calls;
  bounded_list<text, 256> modules;
  bounded_list<site, 2048> sites;
  bounded_list<group, 16384> groups;
  bounded_list<event, 200'000> events;
};

inline constexpr std::array call_names{"copy", "pin", "allocate"};
inline constexpr std::array direction_names{"", "up", "down", "device", "host"};
inline constexpr std::array memory_names{"", "pageable", "pinned", "device", "other"};

}  // namespace ferry::tools
