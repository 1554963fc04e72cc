// Where the backward pass finds the operands that the forward pass does not have.
#pragma once

#include "ops/flash_attn_backward.h"
#include "providers/cpu/attention/call.h"

namespace infiniops::cpu {

// The operands of one backward call. Its tiles have one KV head each.
class BackwardCall : public AttentionCall {
 public:
  explicit BackwardCall(const FlashAttnBackward& op)
      : AttentionCall(op.forward, op.forward.q, op.forward.k, op.forward.v),
        dout_(SlotArray<const char>::Of(op.dout, false)),
        dq_(SlotArray<char>::Of(op.dq, false)),
        dk_(SlotArray<char>::Of(op.dk, false)),
        dv_(SlotArray<char>::Of(op.dv, false)),
        dlse_(SlotArray<const float>::Of(ByToken(op.dlse), false)) {}

  float Lse(const Tile& tile, int row) const { return *Place(lse_, tile, tile.first_head, row); }

  float Dlse(const Tile& tile, int row) const {
    return dlse_.data ? *Place(dlse_, tile, tile.first_head, row) : 0;
  }

  void LoadOut(const Tile& tile, int row, Chunk* out) const {
    LoadRow(Place(out_, tile, tile.first_head, row), out);
  }

  void LoadDout(const Tile& tile, int row, Chunk* dout) const {
    LoadRow(Place(dout_, tile, tile.first_head, row), dout);
  }

  void PrefetchOperands(const Tile& tile, int row) const {
    PrefetchRow(Place(q_, tile, tile.first_head, row), dtype_);
    PrefetchRow(Place(dout_, tile, tile.first_head, row), dtype_);
    PrefetchRow(Place(out_, tile, tile.first_head, row), dtype_);
  }

  void StoreDq(const Tile& tile, int row, const Chunk* dq) const {
    StoreRow(FloatsOf(dq), Place(dq_, tile, tile.first_head, row));
  }

  void StoreDkOrDv(bool value, const Tile& tile, int key, const Floats* gradient) const {
    const int slot = tile.sequence->slots.first_slot + key;
    StoreRow(FloatsOf(gradient), (value ? dv_ : dk_).At(0, slot, tile.first_head));
  }

 private:
  void StoreRow(const float* source, char* target) const {
    DispatchFloat(dtype_, [&](auto element) {
      Convert(source, head_size, reinterpret_cast<decltype(element)*>(target));
    });
  }

  const SlotArray<const char> dout_;
  const SlotArray<char> dq_, dk_, dv_;
  const SlotArray<const float> dlse_;
};

}  // namespace infiniops::cpu
