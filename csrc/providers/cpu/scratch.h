// Memory for a kernel's own use.
#pragma once

#include <cstdint>
#include <memory>

namespace infiniops::cpu {

// An uninitialised temporary array, aligned for `T`. A small one is on the stack, since an aligned
// allocation costs as much as a small task does.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : heap_(count > kLocalCount ? new T[count] : nullptr), data_(heap_ ? heap_.get() : local_) {}
  Scratch(const Scratch&) = delete;

  T* get() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kLocalCount = 1;  // ASan cannot see an overrun within the array.
#else
  static constexpr int64_t kLocalCount = 40 * 1024 / sizeof(T);
#endif

  const std::unique_ptr<T[]> heap_;
  T* const data_;
  T local_[kLocalCount];
};

}  // namespace infiniops::cpu
