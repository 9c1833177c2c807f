// An int** matrix, with each row allocated on its own, goes to the GPU and back.
#include <ferry/ferry.hpp>

#include <iostream>
#include <memory>
#include <vector>

__global__ void negate(int* values) { values[blockIdx.x * blockDim.x + threadIdx.x] *= -1; }

int main() try {
  constexpr int rows = 100;
  constexpr int columns = 256;
  std::vector<std::unique_ptr<int[]>> storage;
  std::vector<int*> table;
  for (int row = 0; row < rows; ++row) {
    table.push_back(storage.emplace_back(std::make_unique<int[]>(columns)).get());
    table[row][row] = row;
  }
  int** matrix = table.data();

  ferry::device_array<int> flat(rows * columns);
  ferry::copy(ferry::rows(matrix, rows, columns), flat);
  negate<<<rows, columns>>>(flat.data());
  ferry::copy(flat, ferry::rows(matrix, rows, columns));
  const bool right = matrix[42][42] == -42 && matrix[42][43] == 0;
  std::cout << (right ? "right" : "wrong") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
