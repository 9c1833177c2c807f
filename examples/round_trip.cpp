// Sends a matrix to the GPU and brings one column back. It has no kernel, so it also runs without
// a GPU, with FERRY_BACKEND=host.
#include <ferry/ferry.hpp>

#include <iostream>
#include <numeric>
#include <vector>

int main() try {
  std::vector<int> values(1000 * 1000);
  std::iota(values.begin(), values.end(), 0);
  ferry::device_array<int, 2> matrix(1000, 1000);
  ferry::copy(values, matrix);

  std::vector<int> column(1000);
  ferry::copy(matrix.view().select(1, 7), column);
  std::cout << column[0] << ' ' << column[1] << " ... " << column.back() << '\n';
  return column.back() == 999'007 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
