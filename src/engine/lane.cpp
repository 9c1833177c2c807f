#include "engine/lane.hpp"

#include <mutex>
#include <vector>

namespace ferry::detail {

struct lane::handles {
  // Urgent, so that spreading a copy's bytes does not wait for the whole of a long kernel.
  std::array<owned_stream, stream_count> streams{owned_stream(true), owned_stream(true)};
  std::array<owned_event, event_count> events{owned_event(), owned_event(), owned_event(),
                                              owned_event(), owned_event(), owned_event(),
                                              owned_event(), owned_event()};

  [[nodiscard]] const context& home() const noexcept { return streams.front().home(); }
};

namespace {

class spare_lanes {
 public:
  static spare_lanes& get() {
    static auto* const spares = new spare_lanes();
    return *spares;
  }

  std::unique_ptr<lane::handles> take() {
    const context here = context::current();
    {
      const std::scoped_lock lock(mutex_);
      std::erase_if(spares_, [&](const auto& each) {
        return each->home().device() == here.device() && each->home() != here;
      });
      for (auto each = spares_.rbegin(); each != spares_.rend(); ++each) {
        if ((*each)->home() == here) {
          std::unique_ptr<lane::handles> found = std::move(*each);
          spares_.erase(std::next(each).base());
          return found;
        }
      }
    }
    return std::make_unique<lane::handles>();
  }

  void give_back(std::unique_ptr<lane::handles> spare) {
    const std::scoped_lock lock(mutex_);
    spares_.push_back(std::move(spare));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<lane::handles>> spares_;
};

}  // namespace

lane::lane() : handles_(spare_lanes::get().take()) {}

lane::~lane() {
  for (std::size_t turn = 0; turn < stream_count && !idle_; ++turn) {
    attempt([&] { active_backend().synchronize(stream(turn)); });
  }
  scratch_ = {};
  attempt([this] { spare_lanes::get().give_back(std::move(handles_)); });
}

cudaStream_t lane::stream(std::size_t turn) const noexcept {
  return handles_->streams[turn % stream_count].get();
}

cudaEvent_t lane::event(std::size_t turn) const noexcept {
  return handles_->events[turn % event_count].get();
}

std::byte* lane::scratch(std::size_t turn, std::size_t bytes) {
  // Both at once, so that running out of memory comes before anything is written.
  for (std::size_t each = 0; each < stream_count && scratch_.back()->data == nullptr; ++each) {
    scratch_[each] =
        allocate(memory_kind::device, bytes,
                 {.device = device_id(handles_->home().device()), .stream = stream(each)});
  }
  return static_cast<std::byte*>(scratch_[turn % stream_count]->data);
}

}  // namespace ferry::detail
