"""Each form that a checkpoint comes in, saved by transformers and read by both."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from measures import assert_same_tokens, generate, load, random_prompts
from models import random_model, tiny_config
from safetensors.torch import load_file, save_file

from infiniops_jax.llama import LLM
from support.checkpoints import BEGIN, edit_json, save_as_on_windows, write_checkpoint
from support.hub import NAME, run_without_hub, write_cache

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def compare(folder, rng, implementation):
    """The prompt is longer than every window and original context here."""
    prompts = random_prompts(rng, 100)

    def compare(reference=None):
        results = generate(folder, "float32", implementation, prompts, new_tokens=16)
        assert_same_tokens(reference or load(folder, "float32"), prompts, results)

    return compare


@pytest.fixture
def compare_on_and_off(folder, compare):
    def check(**switched_off):
        reference = load(folder, "float32")
        compare(reference)
        edit_json(folder / "config.json", **switched_off)
        with pytest.raises(AssertionError):
            compare(reference)

    return check


def save(folder, seed=0, max_shard_size="1GB", **changes):
    random_model(tiny_config(**changes), seed=seed).save_pretrained(folder, max_shard_size=max_shard_size)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({name: t.clone() for name, t in load_file(path).items()}), path, {"format": "pt"})


def test_shards_among_stale_files(folder, tmp_path, compare):
    save(folder, max_shard_size="300KB")
    save(tmp_path / "older", seed=1, max_shard_size="800KB")
    stale = list((tmp_path / "older").glob("model-*.safetensors"))
    assert 1 < len(stale) < len(list(folder.glob("model-*.safetensors")))
    for path in stale:
        shutil.copy(path, folder)
    (folder / "pytorch_model.bin").write_text("not read")
    compare()


def test_a_single_file_beside_an_index(folder, tmp_path, compare, compare_on_and_off):
    save(folder, max_shard_size="300KB")
    save(tmp_path / "other", seed=1)
    shutil.copy(tmp_path / "other/model.safetensors", folder)
    compare()
    edit_json(folder / "config.json", transformers_weights="model.safetensors.index.json")
    compare_on_and_off(transformers_weights=...)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_dtype(folder, compare, dtype):
    random_model(tiny_config()).to(getattr(torch, dtype)).save_pretrained(folder)
    compare()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype
    assert f"torch.{LLM(folder).weights.head.dtype}" == str(theirs)


def test_mixed_dtypes(folder, compare):
    save(folder)
    dtypes = torch.float32, torch.float16, torch.bfloat16
    edit_tensors(folder, lambda ts: {name: ts[name].to(dtypes[i % 3]) for i, name in enumerate(ts)})
    compare()


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head(folder, compare, stored):
    save(folder, tie_word_embeddings=True)

    def store(tensors):
        table = tensors.pop(EMBEDDING)
        return tensors | {name: table.clone() for name in stored}

    edit_tensors(folder, store)
    compare()


def test_a_tied_head_that_differs(folder, compare):
    save(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    reference = load(folder, "float32")
    compare(reference)
    edit_tensors(folder, lambda tensors: {name: tensors[name] for name in tensors.keys() - {HEAD}})
    with pytest.raises(AssertionError):
        compare(reference)


@pytest.mark.parametrize(
    ("made", "edited"),
    [
        ({"head_dim": 40}, {}),
        ({}, {"head_dim": ...}),
        ({"num_key_value_heads": 6}, {"num_key_value_heads": ...}),
        ({"model_type": "qwen3"}, {"head_dim": ..., "layer_types": ..., "rope_parameters": ...}),
    ],
)
def test_head_sizes_given_and_absent(folder, compare, made, edited):
    save(folder, **made)
    edit_json(folder / "config.json", **edited)
    compare()


@pytest.mark.parametrize(
    ("made", "switched_off", "endings"),
    [
        ({"attention_bias": True}, {"attention_bias": False}, ".bias"),
        ({"mlp_bias": True}, {"mlp_bias": False}, ".bias"),
        (
            {"model_type": "qwen3", "head_dim": 32},
            {"model_type": "llama", "architectures": ...},
            ("q_norm.weight", "k_norm.weight"),
        ),
    ],
    ids=["attention bias", "MLP bias", "head norms"],
)
def test_parts_of_a_layer(folder, compare, made, switched_off, endings):
    save(folder, **made)
    reference = load(folder, "float32")
    compare(reference)
    edit_json(folder / "config.json", **switched_off)
    with pytest.raises(ValueError, match="would not use"):
        compare(reference)
    edit_tensors(folder, lambda ts: {name: t for name, t in ts.items() if not name.endswith(endings)})
    with pytest.raises(AssertionError):
        compare(reference)


def test_the_norms_epsilon(folder, compare_on_and_off):
    save(folder, rms_norm_eps=1e-3)
    compare_on_and_off(rms_norm_eps=...)


@pytest.mark.parametrize(
    ("said", "switched_off"),
    [
        ({"max_window_layers": 1, "layer_types": ...}, {"use_sliding_window": False}),
        ({"max_window_layers": 0, "layer_types": ...}, {"sliding_window": 25}),
        (
            {"max_window_layers": 1, "layer_types": ["sliding_attention", "full_attention"]},
            {"layer_types": ...},
        ),
    ],
)
def test_sliding_layers(folder, compare_on_and_off, said, switched_off):
    save(folder, model_type="qwen3", head_dim=32)
    edit_json(folder / "config.json", use_sliding_window=True, sliding_window=24, **said)
    compare_on_and_off(**switched_off)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}


def without(scaling, key):
    return {name: value for name, value in scaling.items() if name != key}


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("scaling", [{}, {"type": "linear", "factor": 4.0}, LLAMA3, YARN], ids=str)
def test_rope_in_both_spellings(folder, compare_on_and_off, scaling, version):
    save(folder)
    if version == 4:
        edit_json(folder / "config.json", rope_parameters=..., rope_theta=500.0, rope_scaling=scaling or None)
    else:
        edit_json(folder / "config.json", rope_parameters=scaling | {"rope_theta": 500.0})
    compare_on_and_off(rope_parameters=..., rope_scaling=..., rope_theta=500.0 if scaling else ...)


@pytest.mark.parametrize(
    ("scaling", "plain"),
    [
        (YARN | {"attention_factor": 0.8}, YARN),
        (YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}, YARN),
        (YARN | {"beta_fast": 2.0}, YARN),
        (YARN | {"beta_slow": 4.0}, YARN),
        (YARN | {"truncate": False}, YARN),
        (YARN | {"factor": None}, YARN),
        (without(YARN, ORIGINAL), YARN),
        (without(LLAMA3, ORIGINAL), LLAMA3),
    ],
    ids=str,
)
def test_rope_options(folder, compare_on_and_off, scaling, plain):
    save(folder)
    edit_json(folder / "config.json", rope_parameters=scaling)
    compare_on_and_off(rope_parameters=plain)


@pytest.mark.parametrize("scaling", [YARN, LLAMA3], ids=["yarn", "llama3"])
def test_an_original_context_at_the_top_level_wins(folder, compare_on_and_off, scaling):
    save(folder)
    edit_json(folder / "config.json", rope_parameters=scaling, **{ORIGINAL: 16})
    compare_on_and_off(**{ORIGINAL: ...})


def test_plain_rope_ignores_a_partial_factor(folder, compare):
    save(folder)
    edit_json(folder / "config.json", partial_rotary_factor=0.5)
    compare()


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("filename", ["config.json", "generation_config.json"])
def test_end_tokens(folder, rng, implementation, filename, several):
    save(folder)
    (folder / "generation_config.json").unlink()
    prompts = random_prompts(rng, 20, 20)
    first, second = (result.token_ids for result in generate(folder, "float32", implementation, prompts, 16))
    edit_json(folder / "config.json", eos_token_id=first[0])  # The file under test overrides it.
    edit_json(folder / filename, eos_token_id=[first[5], second[9]] if several else first[5])

    results = LLM(folder, implementation=implementation).generate(prompts, max_new_tokens=16)
    for prompt, result in zip(prompts, results, strict=True):
        theirs = load(folder, "float32").generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        assert result.token_ids == theirs[0, len(prompt) :].tolist()
    assert 1 < len(results[0].token_ids) <= 6
    assert results[1].finish_reason == "stop" or not several


TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
  {{ tools | tojson(indent=1) }}{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}
{% endif %}
{% if documents is not none %}{{ documents | tojson }}{% endif %}
{% for message in messages %}
  {% if 'tool_calls' in message %}{% continue %}{% endif %}
<think>{{ message.role }}
  {% generation %}
{{ message.content + eos_token }}
  {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}
"""
CHAT = [{"role": "user", "content": "Grüße"}, {"role": "assistant", "content": "Hi", "tool_calls": None}]
VARIABLES = {}, {"speaker": "Ann", "tools": [{"name": "<é>", "a": 1}], "documents": [{"text": "ü"}]}


def save_tokenizer(folder, tmp_path, template=TEMPLATE, **options):
    """Its post-processor adds a begin token, and so does the template."""
    source = write_checkpoint(tmp_path / "source") / "tokenizer.json"
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(source), bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder, **options)


def assert_same_chats(folder, tokenizer):
    llm = LLM(folder, prefix_caching=False)  # A cached prefix changes the order of sums.
    for variables in VARIABLES:
        prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **variables)["input_ids"]
        assert prompt.count(BEGIN) == 1
        expected = llm.generate([prompt], max_new_tokens=2)
        assert llm.chat(CHAT, chat_template_kwargs=variables, max_new_tokens=2) == expected
    assert llm.generate("Grüße", max_new_tokens=2) == llm.generate(
        [tokenizer.encode("Grüße")], max_new_tokens=2
    )


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    "template", [TEMPLATE, {"default": TEMPLATE, "tool_use": "Tools" + TEMPLATE}], ids=["one", "named"]
)
def test_chat_templates_in_both_places(folder, tmp_path, template, in_file):
    save(folder)
    save_tokenizer(folder, tmp_path, template, save_jinja_files=in_file)
    assert (folder / "chat_template.jinja").exists() == in_file
    if in_file:
        edit_json(folder / "tokenizer_config.json", chat_template="stale")
    assert_same_chats(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    "listed", [..., {"258": {"content": "<think>", "special": False}}], ids=["old", "new"]
)
def test_special_tokens_from_other_files(folder, tmp_path, listed):
    save(folder)
    save_tokenizer(folder, tmp_path)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "!"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token == "!") == (258 not in tokenizer.encode("<think>")) == (listed is ...)
    assert_same_chats(folder, tokenizer)


def test_files_saved_on_windows(folder, tmp_path, compare):
    save(folder, max_shard_size="300KB")
    save_tokenizer(folder, tmp_path)
    reference, tokenizer = load(folder, "float32"), transformers.AutoTokenizer.from_pretrained(folder)
    save_as_on_windows(folder)
    compare(reference)
    assert_same_chats(folder, tokenizer)


@pytest.mark.parametrize("hub", ["offline", "unreachable"])
def test_the_cache_without_the_hub(folder, tmp_path, hub):
    save(folder, max_shard_size="300KB")
    save_tokenizer(folder, tmp_path)
    script = f"""
import json
from infiniops_jax.llama import LLM
(result,) = LLM({NAME!r}, implementation="cpu").chat({CHAT!r}, max_new_tokens=16, ignore_eos=True)
print(json.dumps([result.token_ids, result.logprobs]))
"""
    tokens, logprobs = json.loads(run_without_hub(script, write_cache(tmp_path / "cache", folder), hub))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert len(tokens) == 16
    assert_same_tokens(
        load(folder, "float32"), [prompt], [SimpleNamespace(token_ids=tokens, logprobs=logprobs)]
    )
