#pragma once

#include <string>

namespace attn8 {

// Prints each mismatch, and returns their number.
int check_products(const std::string& kernel_name);

}  // namespace attn8
