"""Time what speculation costs on the 8B shape, in our engine or in vLLM.

With random weights no draft is accepted. So a step makes one token, and its time is that of a token.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from engine_work import MODELS, Generate, require_lengths

_RNG = np.random.default_rng(0)
_ROUNDS, _PROMPT, _FIRST_TOKENS, _STEPS, _WHOLE_CALL = 3, 32, 16, 128, 256
_STEP_BATCHES, _CALL_BATCHES = (1, 16, 64), (1, 256)
_DRAFTS = {
    "eagle3": MODELS["8B"].config | {"num_hidden_layers": 1, "draft_vocab_size": 32000},
    "draft_model": MODELS["1B"].config,
}


class Setup(NamedTuple):
    """With a fixed count a step is timed, and with the default settings a whole call."""

    method: str | None
    is_fixed: bool = False
    # A random model soon repeats itself unless it samples. Two of them that sample often draw the same token.
    temperature: float = 0.0


SETUPS = {
    "plain": Setup(None),
    "eagle3-fixed": Setup("eagle3", is_fixed=True),
    "eagle3": Setup("eagle3"),
    "draft_model-fixed": Setup("draft_model", is_fixed=True),
    "draft_model": Setup("draft_model"),
    "plain-sampled": Setup(None, temperature=1.0),
    "ngram-fixed": Setup("ngram", is_fixed=True, temperature=1.0),
    "ngram": Setup("ngram", temperature=1.0),
}


@contextmanager
def config_of(setup: Setup) -> Iterator[dict[str, Any] | None]:
    config = {"method": setup.method, "num_speculative_tokens": 3, "adaptive": not setup.is_fixed}
    with tempfile.TemporaryDirectory() as folder:
        if setup.method in _DRAFTS:
            Path(folder, "config.json").write_text(json.dumps(_DRAFTS[setup.method]))
            config["model"] = folder
        yield config if setup.method else None


@contextmanager
def _ours(config: dict[str, Any] | None) -> Iterator[Generate]:
    from engine_ours import load

    llm = load("8B", prefix_caching=True, speculative_config=config)

    def generate(prompts: list[list[int]], count: int, **sampling: Any) -> None:
        results = llm.generate(prompts, max_new_tokens=count, ignore_eos=True, **sampling)
        require_lengths([result.token_ids for result in results], len(prompts), count)
        if (accepted := sum(result.accepted_tokens for result in results)) > len(prompts) * count / 500:
            raise ValueError(f"Expected hardly any draft to hold, got {accepted} in {len(prompts)} answers.")

    yield generate


@contextmanager
def _vllm(config: dict[str, Any] | None) -> Iterator[Generate]:
    import engine_vllm

    known = config and {key: value for key, value in config.items() if key != "adaptive"}
    with engine_vllm.started("8B", prefix_caching=True, speculative_config=known) as engine:
        yield engine.generate


def _milliseconds(generate: Generate, batch: int, count: int, **sampling: Any) -> float:
    """The first call compiles."""
    times = []
    for _ in range(1 + _ROUNDS):
        prompts = _RNG.integers(100, 100_000, (batch, _PROMPT)).tolist()
        start = time.perf_counter()
        generate(prompts, count, **sampling)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def measure(generate: Generate, setup: Setup) -> Iterator[tuple[str, float]]:
    """Milliseconds. A step is what one more token adds to a call."""
    timed = partial(_milliseconds, generate, temperature=setup.temperature)
    for batch in _STEP_BATCHES if setup.is_fixed or not setup.method else ():
        whole, first = timed(batch, _FIRST_TOKENS + _STEPS), timed(batch, _FIRST_TOKENS)
        yield f"step, batch {batch}", (whole - first) / _STEPS
    for batch in () if setup.is_fixed else _CALL_BATCHES:
        yield f"call, batch {batch}", timed(batch, _WHOLE_CALL)


def run(engine: Callable[..., Any], names: list[str]) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = {}
    for name in names:
        setup = SETUPS[name]
        with config_of(setup) as config, engine(config) as generate:
            for work, milliseconds in measure(generate, setup):
                figures.setdefault(name, {})[work] = milliseconds
                plain = figures.get("plain-sampled" if setup.temperature else "plain", {}).get(work, np.nan)
                print(f"{name:20}{work:18}{milliseconds:10.3f} ms{milliseconds / plain:8.3f} x", flush=True)
        del generate
        gc.collect()  # The next engine needs this one's memory.
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["ours", "vllm"])
    parser.add_argument("--setups", nargs="+", choices=list(SETUPS), default=list(SETUPS), metavar="NAME")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the milliseconds as JSON")
    flags = parser.parse_args()
    figures = run(_vllm if flags.engine == "vllm" else _ours, flags.setups)
    if flags.save:
        flags.save.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
