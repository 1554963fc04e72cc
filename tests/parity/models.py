"""The checkpoints and prompts of the parity tests.

For a GPU host that cannot get SmolLM2, `python tests/parity/models.py FOLDER` writes a cut-down
copy of 30 MB. Name that folder there in INFINIOPS_CUT_CHECKPOINT.
"""

import copy
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LICENSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "Water boils at a lower temperature on a high mountain because",
    _LICENSE[:3200],  # Over 500 tokens.
    _LICENSE[3200:4000],
    _LICENSE[5000:5300],
    _LICENSE[7000:8500],
]

_SMALL = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 600,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "attention_bias": True,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(
        **_SMALL, head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
    ),
    "sliding": transformers.Qwen3Config(
        **_SMALL, head_dim=64, use_sliding_window=True, sliding_window=24, max_window_layers=2
    ),
    "llama3": transformers.LlamaConfig(**_SMALL, mlp_bias=True, rope_parameters=_LLAMA3_ROPE),
    "linear-rope": transformers.LlamaConfig(
        **_SMALL,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    ),
    "1B": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        rope_parameters=_LLAMA3_ROPE,
    ),
}


def tiny_config(model_type="llama", **changes):
    tiny = {"hidden_size": 96, "intermediate_size": 152, "num_hidden_layers": 2, "num_attention_heads": 6}
    return transformers.AutoConfig.for_model(
        model_type, **_SMALL | tiny | {"attention_bias": False} | changes
    )


def random_model(config, device="cpu", seed=0):
    """As initialised, biases are 0, norm weights 1 and attention flat, which hides faults."""
    torch.manual_seed(seed)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        for key, parameter in model.named_parameters():
            if parameter.ndim in (2, 3):
                parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
            elif "norm" in key:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=0.25)
    return model


def make_model(name, folder, device="cpu"):
    """In bfloat16, so that every dtype loads the same values."""
    random_model(CONFIGS[name], device).to(torch.bfloat16).save_pretrained(folder)
    return folder


def drop_tensors(folder, pattern):
    """Those whose names match, if there is a pattern. A checkpoint with unused tensors is refused."""
    path = folder / "model.safetensors"
    kept = {
        name: t.clone() for name, t in load_file(path).items() if not (pattern and re.search(pattern, name))
    }
    save_file(kept, path, {"format": "pt"})


def smollm_prompts():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)(TEXTS)["input_ids"]


def cut_smollm(folder):
    """Its first four layers, and the embedding rows that the texts use."""
    prompts = smollm_prompts()
    used = sorted({token for prompt in prompts for token in prompt})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM, num_hidden_layers=4, dtype=torch.bfloat16
    )
    rows = model.get_input_embeddings().weight.data[used]
    model.resize_token_embeddings(len(used)).weight.data.copy_(rows)
    model.save_pretrained(folder)
    Path(folder, "prompts.json").write_text(json.dumps([[used.index(token) for token in p] for p in prompts]))


if __name__ == "__main__":
    cut_smollm(sys.argv[1])
