"""The table of angles for `rotary_embedding`."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.settings import Settings

_KINDS = ("default", "linear", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians a position, for each pair of a head's elements.
    magnitude: float  # Of the cosines and sines.

    def table(self, positions: jax.Array) -> jax.Array:
        """A row for each position: cosines, then sines. The angles are float32, as in training."""
        angles = positions.astype(jnp.float32)[:, None] * np.array(self.frequencies, np.float32)[None]
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1) * self.magnitude


def read_rope(config: Settings, head_size: int, context: int) -> Rope:
    """Takes the spellings of both transformers 4 and 5."""
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    given = config.section(key)
    if any(isinstance(value, dict) for value in given.values()):
        config.refuse(key, "one set of values for all layers")
    kind = given.text("rope_type") or given.text("type")
    if not kind and not ("factor" in given and given.keys() & {"rope_type", "type"}):
        kind = "default"  # But not for a factor whose kind was left blank.
    if kind not in _KINDS:
        raise ValueError(f"the RoPE kind must be one of {', '.join(_KINDS)}, got {kind!r}")

    def either(key: str) -> Settings:
        return config if given.get(key) is None else given

    theta = either("rope_theta").number("rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":  # For this kind alone, transformers takes no notice of a partial factor.
        return Rope(tuple(frequencies.tolist()), 1.0)
    if (holder := either("partial_rotary_factor")).number("partial_rotary_factor", 1) != 1:
        holder.refuse("partial_rotary_factor", f"1 with RoPE of kind {kind!r}")

    # Each kind slows the frequencies by `factor`, but for a part of each that it keeps.
    original = (given if config.get(_ORIGINAL) is None else config).number(_ORIGINAL, context)
    factor = given.number("factor", context / original if kind == "yarn" else None)
    kept, magnitude = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        kept = _llama3_kept(given, turns=original * frequencies / math.tau)
    elif kind == "yarn":
        if theta <= 1:
            either("rope_theta").refuse("rope_theta", "above 1 with RoPE of kind 'yarn'")
        kept, magnitude = _yarn_kept(given, original, theta, head_size), _yarn_magnitude(given, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), magnitude)


def _llama3_kept(given: Settings, turns: np.ndarray) -> np.ndarray:
    low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
    if high <= low:  # No room for a ramp.
        return (turns >= low).astype(float)
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn_kept(given: Settings, original: float, theta: float, head_size: int) -> np.ndarray:
    def pair_that_turns(key: str, default: float) -> float:
        turns = given.number(key, 0, allow_zero=True) or default  # Within the original context.
        return head_size / 2 * math.log(original / (turns * math.tau), theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if "truncate" not in given or given.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(given: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (given.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))
    default = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return given.number("attention_factor", default)
