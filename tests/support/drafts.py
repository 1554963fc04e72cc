"""Small random EAGLE heads in each published form, and their definitions in NumPy and float64.

    head = write_head(tmp_path / "head", target, "eagle3")  # `target` is a folder of `write_checkpoint`'s.
    logits = draft_logits(head, target, tokens, steps=3)    # [3, the target's vocabulary]

Nothing here imports the product.
"""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

# The method of each form.
FORMS = {
    "eagle": "eagle",  # The authors': a copy of the target's embedding, and a bias.
    "eagle_speculators": "eagle",
    "minicpm": "eagle",  # For vLLM. It has its own embedding and head.
    "minicpm_cpmcu": "eagle",
    "eagle3": "eagle3",  # The authors': no embedding, and a smaller vocabulary.
    "eagle3_vllm": "eagle3",
    "eagle3_speculators": "eagle3",
}
# For `write_checkpoint`: the target of the two MiniCPM forms.
MINICPM = {"model_type": "minicpm", "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 32}
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SIZES = "vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"
_SPECULATORS_KEYS = (
    *(LAYER_IDS, "draft_vocab_size", "target_hidden_size", "fusion_bias", "layernorms"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
)
# The prefix of the body, that of a layer under it, and the projection's name.
_NAMES = {
    "eagle_speculators": ("", "transformer.", "fusion_fc"),
    "minicpm": ("model.", "eagle_layers.{}.", "fc"),
    "eagle3": ("", "midlayer.", "fc"),
}
_USUAL_NAMES = "", "layers.{}.", "fc"


def write_head(folder, target, form, dtype="float32", seed=1, **changes):
    """`changes` are keys of the config, wherever the form keeps them. `...` drops one."""
    theirs, rng = json.loads((target / "config.json").read_text()), np.random.default_rng(seed)
    config = _usual_config(form, theirs) | changes
    config = {key: value for key, value in config.items() if value is not ...}
    tensors = {name: each.astype(dtype) for name, each in _random_tensors(form, config, rng).items()}
    if form == "eagle":
        table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
        tensors["embed_tokens.weight"] = table.astype(dtype)
    if (count := config.get("draft_vocab_size", config["vocab_size"])) < config["vocab_size"]:
        ids = np.sort(rng.choice(config["vocab_size"], count, replace=False))
        tensors |= {"d2t": ids - np.arange(count), "t2d": np.isin(np.arange(config["vocab_size"]), ids)}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_as_published(form, config)))
    (folder / "definition.json").write_text(json.dumps(config | {"form": form}))  # Only this module reads it.
    return folder


def _usual_config(form, theirs):
    config = {key: theirs[key] for key in _SIZES} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "max_position_embeddings": 2048,
        "rope_theta": 300.0,
        "tie_word_embeddings": False,
    }
    if form.startswith("minicpm"):
        config |= {key: theirs[key] for key in MINICPM} | {"architectures": ["MiniCPMForCausalLM"]}
    if form.startswith("eagle3"):
        config["draft_vocab_size"] = theirs["vocab_size"] * 3 // 4
        if theirs["num_hidden_layers"] < 7:  # The default layers are not all there.
            config[LAYER_IDS] = list(range(min(theirs["num_hidden_layers"], 3)))
    own = {
        "minicpm": {"mup_denominator": 5},
        "eagle3_vllm": {"architectures": ["LlamaForCausalLMEagle3"]},
        "eagle3_speculators": {"norm_before_residual": True},
    }
    return config | own.get(form, {})


def _as_published(form, config):
    if form == "eagle3_vllm" and LAYER_IDS in config:
        others = {key: value for key, value in config.items() if key != LAYER_IDS}
        return others | {"eagle_config": {LAYER_IDS: config[LAYER_IDS]}}
    if not form.endswith("speculators"):
        return config
    layer = {key: value for key, value in config.items() if key not in (*_SPECULATORS_KEYS, "architectures")}
    return {key: config[key] for key in _SPECULATORS_KEYS if key in config} | {
        "architectures": ["Eagle3Speculator" if FORMS[form] == "eagle3" else "EagleSpeculator"],
        "speculators_model_type": FORMS[form],
        "speculators_config": {"algorithm": FORMS[form], "verifier": {"name_or_path": "some/target"}},
        "transformer_layer_config": layer,
    }


def _random_tensors(form, config, rng):
    (body, layer_prefix, fc), tensors = _NAMES.get(form, _USUAL_NAMES), {}
    hidden, mlp, is_eagle3 = config["hidden_size"], config["intermediate_size"], FORMS[form] == "eagle3"
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]

    def norm(name, width=hidden):
        tensors[f"{body}{name}.weight"] = rng.uniform(0.5, 1.5, width)

    def linear(name, outputs, inputs, bias=False, body=body):
        tensors[f"{body}{name}.weight"] = rng.normal(size=(outputs, inputs)) * 1.5 / inputs**0.5
        if bias:
            tensors[f"{body}{name}.bias"] = rng.normal(size=outputs) / 4

    for index in range(config["num_hidden_layers"]):
        prefix, inputs = layer_prefix.format(index), hidden * (2 if is_eagle3 and index == 0 else 1)
        biased = config.get("attention_bias")
        for name, outputs in {"q": q, "k": kv, "v": kv}.items():
            linear(f"{prefix}self_attn.{name}_proj", outputs, inputs, biased or config.get("qkv_bias"))
        linear(f"{prefix}self_attn.o_proj", hidden, q, biased)
        for name, shape in {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}.items():
            linear(f"{prefix}mlp.{name}_proj", *shape, config.get("mlp_bias"))
        norm(f"{prefix}post_attention_layernorm")
        if index or form not in ("eagle", "eagle_speculators"):
            norm(f"{prefix}input_layernorm")
        for name in ("q_norm", "k_norm") if config["model_type"] == "qwen3" else ():
            norm(f"{prefix}self_attn.{name}", size)

    if form in ("minicpm", "eagle3_vllm", "eagle3_speculators"):
        linear("embed_tokens", config["vocab_size"], hidden)
    if is_eagle3 or form == "minicpm":
        linear("lm_head", config.get("draft_vocab_size", config["vocab_size"]), hidden, body="")
        norm("norm")
    if form.startswith("minicpm"):
        norm("input_norm1")
        norm("input_norm2")
    if not is_eagle3:
        linear(
            fc, hidden, 2 * hidden, config.get("bias", True) if form == "eagle" else config.get("fusion_bias")
        )
        # No norm follows, so with larger weights each step would magnify the last one's rounding.
        tensors[f"{body}{fc}.weight"] /= 2
        return tensors
    count, width = len(config.get(LAYER_IDS, range(3))), config.get("target_hidden_size", hidden)
    norm(f"{layer_prefix.format(0)}hidden_norm")
    linear(fc, hidden, count * width)
    if config.get("norm_before_fc"):
        norm("input_norm", count * width)
    for index in range(count) if config.get("fc_norm") else ():
        norm(f"fc_norm.{index}", width)
    return tensors


class _Network:
    """A checkpoint's tensors, and Llama's layer on a whole sequence."""

    def __init__(self, folder, config_file):
        self.config = json.loads((folder / config_file).read_text())
        stored = load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix("model."): each.astype(float) for name, each in stored.items()}

    def norm(self, x, name):
        """Nothing if the checkpoint has no such norm."""
        if f"{name}.weight" not in self.tensors:
            return x
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * self.tensors[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def layer(self, prefix, index, normed, residual, branch_scale):
        x = residual + branch_scale * self._attention(f"{prefix}self_attn.", index, normed)
        h = self.norm(x, f"{prefix}post_attention_layernorm")
        gate, up = (self.linear(h, f"{prefix}mlp.{name}_proj") for name in ("gate", "up"))
        return x + branch_scale * self.linear(gate / (1 + np.exp(-gate)) * up, f"{prefix}mlp.down_proj")

    def _attention(self, prefix, index, x):
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        q, k, v = (
            self.norm(self.linear(x, f"{prefix}{n}_proj").reshape(len(x), count, -1), f"{prefix}{n}_norm")
            for n, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        k, v = (np.repeat(each, heads // kv_heads, axis=1) for each in (self._rotated(k), v))
        scores = np.einsum("qhd,khd->hqk", self._rotated(q), k)
        scores *= self.config.get("attention_multiplier", q.shape[-1] ** -0.5)
        distance = np.arange(len(x))[:, None] - np.arange(len(x))
        scores[:, (distance < 0) | (distance >= (self._window(index) or len(x)))] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        out = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        return self.linear(out.reshape(len(x), -1), f"{prefix}o_proj")

    def _rotated(self, x):
        half = int(x.shape[-1] * self.config.get("partial_rotary_factor", 1)) // 2
        angles = np.arange(len(x))[:, None, None] / self.config["rope_theta"] ** (np.arange(half) / half)
        z = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag, x[..., 2 * half :]], -1)

    def _window(self, index):
        config = self.config
        if "layer_types" in config:
            slides = config["layer_types"][index] == "sliding_attention"
        else:
            slides = config.get("use_sliding_window") and index >= config["max_window_layers"]
        return config["sliding_window"] if slides else None


def target_states(target, tokens):
    """The states after the final norm, and the streams that enter each layer and then that norm."""
    network = _Network(target, "config.json")
    config, layers = network.config, network.config["num_hidden_layers"]
    scale = config["scale_depth"] / layers**0.5 if "scale_depth" in config else 1
    scale *= config.get("residual_multiplier", 1)
    factor = config.get("scale_emb", 1) * config.get("embedding_multiplier", 1)
    streams = [network.tensors["embed_tokens.weight"][np.asarray(tokens)] * factor]
    for index in range(layers):
        normed = network.norm(streams[-1], f"layers.{index}.input_layernorm")
        streams.append(network.layer(f"layers.{index}.", index, normed, streams[-1], scale))
    return network.norm(streams[-1], "norm"), streams


def draft_logits(head, target, tokens, steps, states=None, choose=None):
    """`[steps, the target's vocabulary]` logits for the tokens after `tokens`, -inf where the head has none.

    `states` is what `target_states` gives for `tokens`, or for any sequence that starts with `tokens[:-1]`.
    Each step goes on with `choose(step, its logits)`, or else with the best token.
    """
    own, theirs = _Network(head, "definition.json"), _Network(target, "config.json")
    hidden, streams = states or target_states(target, tokens[:-1])
    rows = _first_states(own, hidden, streams)[: len(tokens) - 1]
    following, logits = list(tokens[1:]), []  # Row i has the state of position i, and token i + 1.
    for step in range(steps):
        state, scores = (each[-1] for each in _run_head(own, theirs, following, rows))
        logits.append(np.full(own.config["vocab_size"], -np.inf))
        logits[-1][np.arange(len(scores)) + np.int64(own.tensors.get("d2t", 0))] = scores
        following.append(int(choose(step, logits[-1]) if choose else logits[-1].argmax()))
        rows = np.vstack([rows, state])
    return np.array(logits)


def _first_states(own, hidden, streams):
    if FORMS[own.config["form"]] == "eagle" or not own.config.get("use_aux_hidden_state", True):
        return hidden
    layers = len(streams) - 1
    ids = sorted(own.config.get(LAYER_IDS, [2, layers // 2, layers - 3]))
    joined = np.hstack([own.norm(streams[layer], f"fc_norm.{place}") for place, layer in enumerate(ids)])
    return own.linear(own.norm(joined, "input_norm"), "fc")


def _run_head(own, theirs, tokens, states):
    """Each row's next state and its logits."""
    config, form = own.config, own.config["form"]
    _, layer_prefix, fc = _NAMES.get(form, _USUAL_NAMES)
    table = own.tensors.get("embed_tokens.weight", theirs.tensors["embed_tokens.weight"])
    embedded, first = table[tokens] * config.get("scale_emb", 1), layer_prefix.format(0)
    if FORMS[form] == "eagle3":
        normed_states = own.norm(states, f"{first}hidden_norm")
        x = normed_states if config.get("norm_before_residual", form == "eagle3_speculators") else states
        normed = np.hstack([own.norm(embedded, f"{first}input_layernorm"), normed_states])
    else:
        x = own.linear(np.hstack([own.norm(embedded, "input_norm1"), own.norm(states, "input_norm2")]), fc)
        normed = own.norm(x, f"{first}input_layernorm")

    depth = theirs.config["num_hidden_layers"] + 1 if form == "minicpm_cpmcu" else config["num_hidden_layers"]
    scale = (
        config["scale_depth"] / config.get("mup_denominator", depth) ** 0.5 if "scale_depth" in config else 1
    )
    for index in range(config["num_hidden_layers"]):
        prefix = layer_prefix.format(index)
        x = own.layer(prefix, index, own.norm(x, f"{prefix}input_layernorm") if index else normed, x, scale)

    final = own.norm(x, "norm") if FORMS[form] == "eagle3" else x
    lender = own if "lm_head.weight" in own.tensors else theirs
    logits = lender.linear(final, "lm_head" if "lm_head.weight" in lender.tensors else "embed_tokens")
    width = lender.config["hidden_size"]
    logits /= width / lender.config.get("dim_model_base", width) * lender.config.get("logits_scaling", 1)
    return final if config.get("norm_output") else x, logits * config.get("logit_scale", 1)
