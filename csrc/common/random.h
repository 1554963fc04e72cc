// Counter-based random numbers: each is a function of a key and a number alone.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/indexing.h"

namespace infiniops {

// A Threefry key, as jax.random has it.
struct RandomKey {
  uint32_t high, low;

  // What jax.random.fold_in gives: Threefry-2x32, with 20 rounds, of the counter (0, number).
  INFINIOPS_HOST_DEVICE RandomKey FoldIn(uint32_t number) const {
    uint32_t a = high, b = number + low;
    const auto mix = [&](int rotation) {
      a += b;
      b = (b << rotation | b >> (32 - rotation)) ^ a;
    };
    const uint32_t schedule[3] = {high, low, high ^ low ^ 0x1BD11BDA};
    for (uint32_t step = 1; step <= 5; ++step) {
      const bool odd = step % 2;
      mix(odd ? 13 : 17);
      mix(odd ? 15 : 29);
      mix(odd ? 26 : 16);
      mix(odd ? 6 : 24);
      a += schedule[step % 3];
      b += schedule[(step + 1) % 3] + step;
    }
    return {a, b};
  }

  // An exponential variate, positive and finite. An unlikely token is drawn only when its variate
  // is tiny, so the uniform number behind it uses all 64 bits to be precise near 0.
  INFINIOPS_HOST_DEVICE float Exponential() const {
    const float uniform =
        (static_cast<float>(high) + (static_cast<float>(low) + 0.5f) * 0x1p-32f) * 0x1p-32f;
    return -log1pf(-fminf(uniform, 1 - 0x1p-24f));
  }
};

}  // namespace infiniops
