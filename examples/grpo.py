"""Reinforcement learning with GRPO, on one model for the rollouts and the gradient.

The toy reward teaches SmolLM2 to answer in 25 characters. It needs `pip install optax`.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from infiniops_jax.llama import LLM, PackedKV, Result

QUESTIONS = ["What is rain?", "Why do cats purr?", "How is bread made?", "What is the Moon?"]
GROUP, NEW_TOKENS, TEMPERATURE = 8, 16, 0.9  # A group is the answers to one question.
UPDATES, CLIP = 2, 0.2  # Each update takes its share of a step's answers.


class Batch(NamedTuple):
    """Prompts and their answers, packed end to end. Padding fixes the shapes, so `update` compiles once."""

    tokens: np.ndarray
    positions: np.ndarray
    cu_seqlens: np.ndarray
    rows: np.ndarray  # `[answers, NEW_TOKENS]`, as are the next two: the row that predicts each new token.
    sampled_logprobs: np.ndarray
    mask: np.ndarray


def reward(answer: Result) -> float:
    return -abs(len(answer.text or "") - 25)


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    groups = rewards.reshape(-1, GROUP)
    return ((groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)).ravel()


def load(name: str, dtype: str) -> tuple[LLM, list[list[int]]]:
    """The model, and each question's prompt."""
    # By default the KV cache may grow into the memory that the optimizer needs.
    llm = LLM(name, dtype=dtype, logprobs_mode="processed_logprobs", kv_cache_tokens=4096)
    assert llm.tokenizer
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    return llm, [llm.tokenizer.apply_chat_template(chat) for chat in chats]


def roll_out(llm: LLM, prompts: list[list[int]], seed: int) -> list[Result]:
    # The trainer applies only the temperature, so the checkpoint's defaults for the rest are turned off.
    plain: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    return llm.generate(
        prompts, n=GROUP, max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE, seed=seed, **plain
    )


def pack(prompts: list[list[int]], answers: list[Result], max_seqlen: int) -> Batch:
    """Takes a prompt for each answer."""
    tokens, positions = np.zeros((2, len(answers) * max_seqlen), np.int32)
    rows = np.zeros((len(answers), NEW_TOKENS), np.int32)
    logprobs, mask = np.zeros((2, *rows.shape), np.float32)
    bounds = [0]
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        start, count = bounds[-1], len(answer.token_ids)
        end = start + len(prompt) + count
        tokens[start:end], positions[start:end] = prompt + answer.token_ids, range(end - start)
        rows[index, :count] = range(end - count - 1, end - 1)
        logprobs[index, :count], mask[index, :count] = answer.logprobs, 1
        bounds.append(end)
    return Batch(tokens, positions, np.array(bounds, np.int32), rows, logprobs, mask)


def token_logprobs(model: Any, weights: Any, batch: Batch) -> jax.Array:
    kv = PackedKV(model, batch.cu_seqlens, max_seqlen=len(batch.tokens) // len(batch.rows))
    hidden, _ = model.forward(weights, batch.tokens, batch.positions, kv)
    rows = batch.rows.ravel()
    logits = model.logits(weights, hidden[rows]) / TEMPERATURE
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tokens[rows + 1])
    return -surprise.reshape(batch.rows.shape)


def clipped_loss(logprobs: jax.Array, batch: Batch, advantages: jax.Array) -> jax.Array:
    ratio, advantages = jnp.exp(logprobs - batch.sampled_logprobs), advantages[:, None]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -jnp.mean((gain * batch.mask).sum(1) / batch.mask.sum(1))


def train(name: str, dtype: str, steps: int, learning_rate: float, seed: int) -> None:
    llm, prompts = load(name, dtype)
    weights = optax.tree_utils.tree_cast(llm.weights, "float32")  # 16 bits would round the updates away.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    # Optax leaves its step count on no device in particular, which would cost a second compile.
    state = jax.device_put(optimizer.init(weights), llm.weights.embedding.sharding)

    def loss(weights: Any, batch: Batch, advantages: jax.Array) -> jax.Array:
        logprobs = token_logprobs(llm.model, optax.tree_utils.tree_cast(weights, dtype), batch)
        return clipped_loss(logprobs, batch, advantages)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: Any, state: Any, batch: Batch, advantages: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, batch, advantages), state)
        return optax.apply_updates(weights, updates), state

    repeated = [prompt for prompt in prompts for _ in range(GROUP)]
    max_seqlen = max(map(len, prompts)) + NEW_TOKENS
    for step, step_seed in enumerate(np.random.default_rng(seed).integers(2**31, size=steps).tolist()):
        answers = roll_out(llm, prompts, step_seed)
        rewards = np.array([reward(answer) for answer in answers], np.float32)
        print(f"step {step:2}  mean reward {rewards.mean():6.2f}  {answers[0].text!r}", flush=True)
        advantages = group_advantages(rewards)
        for part in (slice(first, None, UPDATES) for first in range(UPDATES)):
            batch = pack(repeated[part], answers[part], max_seqlen)
            weights, state = update(weights, state, batch, advantages[part])
        llm.update_weights(weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # Attention's GPU kernels take 16 bits.
    parser.add_argument("--dtype", default="float32" if jax.default_backend() == "cpu" else "bfloat16")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    train(flags.model, flags.dtype, flags.steps, flags.learning_rate, flags.seed)
