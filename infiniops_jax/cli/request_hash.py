"""Identifies a prompt and its options in an `--output` file.

No later release may change a hash. docs/command-line.md defines it.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infiniops_jax.cli.plan import Plan
from infiniops_jax.llama import Chat

# A part of the format, whatever the defaults become. An option at such a value stays out of the hash.
NEUTRAL: Mapping[str, Any] = {
    **dict.fromkeys(["temperature", "top_k", "min_p", "presence_penalty", "frequency_penalty"], 0),
    **dict.fromkeys(["min_new_tokens", "top_logprobs"], 0),
    **dict.fromkeys(["top_p", "repetition_penalty", "n"], 1),
    **dict.fromkeys(["ignore_eos", "prompt_logprobs", "no_chat_template", "other_tokenizer"], False),
    "stop": [],
    "stop_token_ids": [],
    "logit_bias": [],
    "logprobs_mode": "raw_logprobs",
}


def without_neutral(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value not in (None, NEUTRAL.get(key))}


@dataclass(frozen=True)
class RequestHashes:
    """The hashes of one job's prompts."""

    plan: Plan
    no_chat_template: bool
    logprobs_mode: str
    other_tokenizer: bool  # So that a release which lacks --tokenizer refuses the file.

    def of(self, index: int, defaults: Mapping[str, float]) -> str:
        """With `defaults` for the options that the user left unset."""
        entry = self.plan.entries[index]
        request = {**defaults, **self.plan.options(index), "id": entry.id}
        request |= {"logprobs_mode": self.logprobs_mode, "other_tokenizer": self.other_tokenizer}
        for name in ("stop", "stop_token_ids"):
            request[name] = sorted(set(request.get(name, ())))
        request["logit_bias"] = sorted(request.get("logit_bias", {}).items())
        if "json_schema" in request:  # As text, since an answer has the properties in the schema's order.
            request["json_schema"] = json.dumps(request["json_schema"], separators=(",", ":"))
        if "seed" in entry.options:  # It gives other draws than the same number in --seed.
            request["prompt_seed"] = request.pop("seed")
        match entry.prompt:
            case Chat(messages=messages, variables=variables):
                request |= {"messages": messages, "chat_template_kwargs": variables or None}
            case str(text):
                request |= {"prompt": text, "no_chat_template": self.no_chat_template}
            case ids:
                request["token_ids"] = ids
        used = json.dumps(without_neutral(request), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(used.encode()).hexdigest()[:32]
