"""RoPE's frequencies, as a config gives them, and the table of angles for `rotary_embedding`."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.settings import Settings

_KINDS = ("default", "linear", "llama3", "yarn", "longrope")
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


@dataclass(frozen=True)
class Rope:
    """The rotation of one kind of layer."""

    frequencies: tuple[float, ...]  # Radians a position, for each pair of rotated channels.
    magnitude: float = 1.0  # Of the cosines and sines.
    max_context: int | None = None  # longrope's short factors hold only within the original context.

    def table(self, positions: jax.Array) -> jax.Array:
        """A row for each position: cosines, then sines. The angles are float32, as in training."""
        angles = jnp.asarray(positions, jnp.float32)[:, None] * np.array(self.frequencies, np.float32)[None]
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1) * self.magnitude


def rope_parameters(config: Settings) -> Settings:
    """RoPE's own object in a config of transformers 4 or 5."""
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    given = config.section(key)
    if any(isinstance(value, dict) for value in given.values()):
        config.refuse(key, "one set of values for all layers")
    return given


def rope_kind(given: Settings) -> str | None:
    kind = given.text("rope_type") or given.text("type")
    if not kind and not ("factor" in given and given.keys() & {"rope_type", "type"}):
        return "default"  # But not for a factor whose kind was left blank.
    return "longrope" if kind == "su" else kind


def read_rope(
    config: Settings, head_size: int, context: int, max_model_len: int | None, may_be_partial: bool = False
) -> Rope:
    """With `may_be_partial`, the family rotates only the channels that `partial_rotary_factor` gives."""
    given = rope_parameters(config)
    if (kind := rope_kind(given)) not in _KINDS:
        raise ValueError(f"the RoPE kind must be one of {', '.join(_KINDS)}, got {kind!r}")

    def either(key: str) -> Settings:
        return config if given.get(key) is None else given

    width = head_size
    if may_be_partial:
        width = int(head_size * min(either(_PARTIAL).number(_PARTIAL, 1), 2))
        if not 0 < width <= head_size or width % 2:
            either(_PARTIAL).refuse(_PARTIAL, f"a part of the {head_size} channels that is an even number")
    elif kind != "default" and either(_PARTIAL).number(_PARTIAL, 1) != 1:  # transformers ignores it there.
        either(_PARTIAL).refuse(_PARTIAL, f"1 with RoPE of kind {kind!r}")

    theta = either("rope_theta").number("rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, width, 2) / width)
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))
    holder = given if config.get(_ORIGINAL) is None else config
    original = holder.number(_ORIGINAL, context)
    if kind == "longrope":
        if original < 2:
            holder.refuse(_ORIGINAL, "2 or more")
        return _longrope(given, frequencies, original, context, max_model_len or context)

    # Each other kind divides the frequencies by `factor`, but for a part of each that it keeps.
    factor = given.number("factor", context / original if kind == "yarn" else None)
    kept, magnitude = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        kept = _llama3_kept(given, rotations=original * frequencies / math.tau)
    elif kind == "yarn":
        if theta <= 1:
            either("rope_theta").refuse("rope_theta", "above 1 with RoPE of kind 'yarn'")
        kept, magnitude = _yarn_kept(given, original, theta, width), _yarn_magnitude(given, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), magnitude)


def _longrope(given: Settings, frequencies: np.ndarray, original: float, context: int, in_use: int) -> Rope:
    """The factors are chosen once, as in vLLM. A change within a request would invalidate its cached keys."""
    for key in ("short_mscale", "long_mscale"):
        if given.get(key) is not None:
            given.refuse(key, "absent, because transformers ignores it and vLLM does not")
    short, long = (given.numbers(key, len(frequencies)) for key in ("short_factor", "long_factor"))
    factor = max(given.number("factor", context / original), 1)
    magnitude = given.number("attention_factor", math.sqrt(1 + math.log(factor, original)))
    if in_use > original:
        return Rope(tuple((frequencies / long).tolist()), magnitude)
    return Rope(tuple((frequencies / short).tolist()), magnitude, int(original))


def _llama3_kept(given: Settings, rotations: np.ndarray) -> np.ndarray:
    low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
    if high <= low:  # No room for a ramp.
        return (rotations >= low).astype(float)
    return np.clip((rotations - low) / (high - low), 0, 1)


def _yarn_kept(given: Settings, original: float, theta: float, head_size: int) -> np.ndarray:
    def pair_that_rotates(key: str, default: float) -> float:
        rotations = given.number(key, 0, allow_zero=True) or default  # Within the original context.
        return head_size / 2 * math.log(original / (rotations * math.tau), theta)

    first, last = pair_that_rotates("beta_fast", 32), pair_that_rotates("beta_slow", 1)
    if "truncate" not in given or given.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(given: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (given.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))
    default = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return given.number("attention_factor", default)
