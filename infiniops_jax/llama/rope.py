"""The table of angles for `rotary_embedding`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_KEYS_OF_KIND = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    scaling: tuple[float, ...]  # The values of its kind's keys.

    @classmethod
    def from_config(cls, raw: dict[str, Any]) -> "Rope":
        """Takes the spellings of both transformers 4 and 5."""
        given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
        kind = given.get("rope_type") or given.get("type") or "default"
        if kind not in _KEYS_OF_KIND:
            raise ValueError(f"the RoPE kind must be one of {', '.join(_KEYS_OF_KIND)}, got {kind!r}")
        if missing := [key for key in _KEYS_OF_KIND[kind] if given.get(key) is None]:
            raise ValueError(f"RoPE of kind {kind!r} needs `{missing[0]}`")
        theta = given.get("rope_theta") or raw.get("rope_theta") or 10000
        return cls(kind, float(theta), tuple(float(given[key]) for key in _KEYS_OF_KIND[kind]))

    def table(self, positions: int, head_size: int) -> np.ndarray:
        """`[positions, head_size]`: cosines, then sines. Angles are float32, as in training."""
        frequencies = self.theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.kind == "linear":
            frequencies /= self.scaling[0]
        elif self.kind == "llama3":
            factor, low, high, original_context = self.scaling
            kept = np.clip((original_context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / factor
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
