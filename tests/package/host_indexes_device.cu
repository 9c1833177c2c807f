// Must not compile.
#include <ferry/array.hpp>

int first_element(ferry::device_array<int>& numbers) { return numbers.view()[0]; }
