// How one thread waits for another.
#pragma once

#include <thread>

namespace infiniops::cpu {

// Spins briefly. Then it yields, in case the thread that it waits for needs this core.
template <class Condition>
void WaitUntil(Condition holds) {
  for (int spins = 0; !holds(); spins += spins < 64) {
    if (spins == 64) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

}  // namespace infiniops::cpu
