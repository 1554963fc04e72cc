// The RoPE that rotary_embedding and the cache append have in common.
#pragma once

#include <vector>

#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

// The cosines and sines of one position, which rotate any number of heads.
class Rotation {
 public:
  Rotation(int64_t pairs, bool is_neox, bool inverse)
      : pairs_(pairs),
        is_neox_(is_neox),
        sine_sign_(inverse ? -1 : 1),
        cosines_(pairs),
        sines_(pairs),
        channels_(2 * pairs) {}

  template <class Table>
  void SetAngles(const Table* cosines, const Table* sines) {
    Convert(cosines, pairs_, cosines_.data());
    Convert(sines, pairs_, sines_.data());
  }

  // Rotates the first `2 * pairs` channels in place.
  template <class T>
  void Rotate(T* head) {
    Convert(head, 2 * pairs_, channels_.data());
    is_neox_ ? RotateChannels<true>() : RotateChannels<false>();
    Convert(channels_.data(), 2 * pairs_, head);
  }

 private:
  template <bool kNeox>
  void RotateChannels() {
    for (int64_t i = 0; i < pairs_; ++i) {
      const int64_t at_x = kNeox ? i : 2 * i, at_y = kNeox ? pairs_ + i : 2 * i + 1;
      const float x = channels_[at_x], y = channels_[at_y];
      const float cosine = cosines_[i], sine = sine_sign_ * sines_[i];
      channels_[at_x] = x * cosine - y * sine;
      channels_[at_y] = y * cosine + x * sine;
    }
  }

  const int64_t pairs_;
  const bool is_neox_;
  const float sine_sign_;
  std::vector<float> cosines_, sines_, channels_;
};

}  // namespace infiniops::cpu
