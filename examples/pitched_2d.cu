// A kernel indexes a pitched matrix without any pitch arithmetic.
#include <ferry/ferry.hpp>

#include <iostream>
#include <vector>

__global__ void add_row_number(ferry::view<int, 2> matrix) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = blockIdx.y;
  if (column < matrix.extent(1)) {
    matrix(row, column) += row;
  }
}

int main() try {
  constexpr int rows = 300;
  constexpr int columns = 1000;
  ferry::pitched_array<int, 2> matrix(rows, columns);
  ferry::fill(matrix, 7);
  add_row_number<<<dim3((columns + 255) / 256, rows), 256>>>(matrix.view());

  std::vector<int> last_column(rows);
  ferry::copy(matrix.view().select(1, columns - 1), last_column);
  const bool right = last_column.front() == 7 && last_column.back() == 7 + rows - 1;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
