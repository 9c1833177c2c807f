// Must not compile. nvcc itself would let the call in a generic lambda pass.
#include <ferry/array.hpp>

int first_element(ferry::device_array<int>& numbers) {
  return [](auto elements) { return elements[0]; }(numbers.view());
}
