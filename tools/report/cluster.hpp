#pragma once

#include "results/result_file.hpp"

#include <span>
#include <string>
#include <vector>

namespace ferry::tools {

/// One rate, over all the GPUs of one model that measured it.
struct fleet_row {
  std::string model;
  std::string label;
  std::string unit;
  std::size_t nodes;
  double slowest, median, fastest;
  std::string slowest_node;
};

struct slow_node {
  std::string name;
  std::size_t slow_rows;
  /// Of its worst row.
  double share_of_median;
  std::string evidence;
};

struct cluster_view {
  std::vector<fleet_row> rows;
  /// The slowest first.
  std::vector<slow_node> slow;
  std::vector<std::string> missing;
};

/// As "node7, rank 3".
[[nodiscard]] std::string node_name(const result_file& file);

/// Compares like with like: never two models of GPU, nor a CPU with a GPU. A node is slow if even
/// its best sample of some rate is well below the median of all.
[[nodiscard]] cluster_view survey_cluster(std::span<const result_file> files,
                                          std::span<const std::string> expected_hosts);

}  // namespace ferry::tools
