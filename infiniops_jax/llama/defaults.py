"""The values that a checkpoint's `generation_config.json` gives the options that a request leaves unset."""

import sys
from dataclasses import dataclass, field

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.llama.sampling_params import OFF, SamplingParams

_FILTERS = "top_k", "top_p", "min_p"


@dataclass(frozen=True)
class SamplingDefaults:
    """A value is checked when a request needs it, so a bad one that nobody uses stops nothing."""

    generation: Settings = field(default_factory=Settings)
    checkpoint_name: str = ""

    def taken_by(self, params: SamplingParams) -> dict[str, float]:
        """The options that `params` leaves at `None` and that apply to it, each with its value."""
        if params.max_new_tokens == 0:
            return {}
        taken = self._of_unset(params, "temperature")
        if taken.get("temperature", params.temperature):
            taken |= self._of_unset(params, *_FILTERS)
        return taken | self._of_unset(params, "repetition_penalty")

    def _of_unset(self, params: SamplingParams, *names: str) -> dict[str, float]:
        values = {}
        for name in names:
            try:
                if getattr(params, name) is None:
                    values[name] = _read(self.generation, name)
            except ValueError as error:
                raise ValueError(
                    f"generation_config.json of {self.checkpoint_name!r}: {error}. "
                    f"Correct the file, or set {name} yourself."
                ) from None
        return values


def _read(generation: Settings, name: str) -> float:
    """It takes all that transformers takes, and vLLM's `temperature=0` and `top_k=-1` too."""
    if name == "repetition_penalty":
        return generation.number(name, 1.0)
    if not generation.flag("do_sample"):
        return OFF[name]
    if name == "top_k":
        return 0 if generation.get(name) == -1 else generation.integer(name, 0, allow_zero=True)
    value = generation.number(name, 0.0 if name == "min_p" else 1.0, allow_zero=True)
    if name == "top_p":  # In transformers, 0 keeps the best token, and more than 1 keeps all.
        return min(max(value, sys.float_info.min), 1.0)
    if name == "min_p" and value > 1:
        generation.refuse(name, "from 0 to 1")
    return value
