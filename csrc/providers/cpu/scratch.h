// Memory for a kernel's own use.
#pragma once

#include <cstdint>
#include <memory>

namespace infiniops::cpu {

// Aligned for `T`, and not cleared.
template <class T>
std::unique_ptr<T[]> Scratch(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

}  // namespace infiniops::cpu
