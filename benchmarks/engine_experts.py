"""How many experts the work of engines.py reads, and the least bytes that a decode step then reads."""

from collections.abc import Iterator, Sequence

import numpy as np
from engine_work import MODELS, Engine, Record, Work, failure, new_prompts
from expert_work import randomly_chosen


def random_routing(model: str, work: Work) -> float:
    config, tokens = MODELS[model].config, len(work.lengths) if work.baseline_tokens else sum(work.lengths)
    return randomly_chosen(config["num_experts"], config["num_experts_per_tok"], tokens)


def distinct_experts(routes: np.ndarray, work: Work) -> float:
    """The mean over the layers and the work's steps. `routes` is [layers, sequences, positions, topk]."""
    steps = routes[:, :, -work.steps :].swapaxes(1, 2) if work.baseline_tokens else routes[:, None]
    ids = np.sort(steps.reshape(*steps.shape[:2], -1))
    return 1 + float(np.count_nonzero(np.diff(ids), axis=-1).mean())


def experts_read(engine: Engine, works: Sequence[Work]) -> Iterator[Record]:
    """Generates as the timed calls do, then has the engine route those sequences again."""
    for work in works:
        try:
            prompts = new_prompts(work)
            answers = engine.generate(prompts, work.new_tokens, **work.sampling)
            # No step takes the last token as its input.
            inputs = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
            yield {"work": work.name, "experts": distinct_experts(engine.routes(np.array(inputs)), work)}
        except Exception as error:
            yield failure(f"{work.name}'s routing", error)


def step_bytes(model: str, work: Work, experts: float) -> float:
    """The weights, keys and values of a decode step in which each layer reads `experts` experts."""
    config, context = MODELS[model].config, work.lengths[0] + work.baseline_tokens + work.steps / 2
    hidden, head_size, kv_heads = config["hidden_size"], config["head_dim"], config["num_key_value_heads"]
    attention = 2 * (config["num_attention_heads"] + kv_heads) * head_size
    projections = (
        MODELS[model].weight_bytes * hidden * (attention + 3 * experts * config["moe_intermediate_size"])
    )
    router, cache = 2 * config["num_experts"] * hidden, 4 * len(work.lengths) * context * kv_heads * head_size
    return config["num_hidden_layers"] * (projections + router + cache) + 2 * config["vocab_size"] * hidden
