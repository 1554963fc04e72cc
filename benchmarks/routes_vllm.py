"""The experts that vLLM's model picks for each token, recorded without a setting that would slow it."""

from typing import Any

import numpy as np
from engine_work import Generate

WORKER_EXTENSION = f"{__name__}.RouteRecorder"
# A CUDA graph calls no Python, so each step must have more tokens than the 512 of vLLM's largest graph.
# Its steps hold a multiple of this many, so none ends within a prompt of this length.
_PROMPT_MULTIPLE = 1024


class RouteRecorder:
    """vLLM adds these methods to its worker, which is in another process."""

    def _routers_of_experts(self: Any) -> list[Any]:
        routers = (getattr(module, "router", None) for module in self.get_model().modules())
        return [router for router in routers if hasattr(router, "set_capture_fn")]

    def begin_recording_routes(self) -> None:
        routers = self._routers_of_experts()
        self._recorded_routes: list[list[Any]] = [[] for _ in routers]
        for router, steps in zip(routers, self._recorded_routes, strict=True):
            router.set_capture_fn(lambda ids, steps=steps: steps.append(ids.clone()))

    def end_recording_routes(self, padded_length: int, length: int) -> list[list[bytes]]:
        """For each layer and prompt, the int16 ids of the first `length` tokens."""
        for router in self._routers_of_experts():
            router.set_capture_fn(None)

        def unpadded(ids: Any) -> list[bytes]:
            by_prompt = ids.cpu().numpy().reshape(-1, padded_length, ids.shape[-1])
            return [prompt[:length].astype(np.int16).tobytes() for prompt in by_prompt]

        return [[prompt for ids in steps for prompt in unpadded(ids)] for steps in self._recorded_routes]


def routes(llm: Any, generate: Generate, sequences: np.ndarray) -> np.ndarray:
    """Prefills the sequences. The padding follows them, so it changes none of their routes."""
    count, length = sequences.shape
    padded = np.pad(sequences, [(0, 0), (0, -length % _PROMPT_MULTIPLE)], mode="wrap")
    llm.collective_rpc("begin_recording_routes")
    generate(padded.tolist(), 1)
    (layers,) = llm.collective_rpc("end_recording_routes", args=(padded.shape[1], length))
    if (recorded := {len(prompts) for prompts in layers}) != {count}:
        raise ValueError(f"Expected the routes of {count} prompts from each layer, got {sorted(recorded)}.")
    ids = np.frombuffer(b"".join(prompt for prompts in layers for prompt in prompts), np.int16)
    return ids.reshape(len(layers), count, length, -1)
