// Makes each kind of memory, and copies between them, through the installed shared library.
#include <ferry/ferry.hpp>

#include <array>
#include <exception>
#include <iostream>
#include <vector>

namespace {

bool round_trips() {
  std::vector<int> first{1, 2, 3};
  std::vector<int> second{4, 5, 6};
  const std::array table{first.data(), second.data()};
  const ferry::stream stream;
  ferry::event done;

  ferry::pitched_array<int, 2> matrix(2, 3, stream);
  ferry::fill(matrix, 7, stream);
  ferry::copy(ferry::rows(table.data(), 2, 3), matrix, stream);
  done.record(stream);
  done.synchronize();

  ferry::cuda_array<int, 2> image(2, 3);
  ferry::copy(matrix, image);
  const ferry::texture texture(image);
  const ferry::surface surface(image);

  ferry::managed_array<int, 2> managed(2, 3);
  ferry::copy(image, managed);
  ferry::advise(managed, ferry::advice::read_mostly);
  ferry::prefetch(managed, ferry::cpu);

  std::vector<int, ferry::pinned_allocator<int>> swapped(6);
  ferry::batch pieces;
  pieces.add(ferry::indexed(managed, {1, 0}), swapped);
  ferry::copy_async(pieces, stream).wait();

  const ferry::registration pinned(first);
  ferry::copy_bytes(swapped.data(), first.data(), 3 * sizeof(int));
  ferry::trim();
  return first == second && ferry::to_mdspan(managed.view())(1, 2) == 6 &&
         ferry::stats().pinned_in_use > 0;
}

bool errors_keep_their_type() {
  try {
    const ferry::device_array<int> nowhere(1, ferry::device_id(ferry::device_count()));
  } catch (const ferry::invalid_argument&) {
    return true;
  }
  return false;
}

}  // namespace

int main() try {
  return round_trips() && errors_keep_their_type() ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
