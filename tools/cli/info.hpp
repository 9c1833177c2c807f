#pragma once

namespace ferry::tools {

/// Prints the GPUs, their links, the CPUs, and what each supports.
void print_info();

}  // namespace ferry::tools
