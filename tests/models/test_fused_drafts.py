"""Neither a target's streams nor a head's concatenations end a run of `fuse`."""

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.models.families import FAMILIES, read_model
from support.checkpoints import CONFIG, edit_config, write_checkpoint
from support.drafts import FORMS, LAYER_IDS, MINICPM, write_head
from support.hlo import runs_of
from support.loaded_drafts import load_pair

NEEDS_CUDA = pytest.mark.skipif(providers.CUDA.module is None, reason="needs the CUDA module")
pytestmark = pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])


def decode_kv(layers, rows):
    lengths, table = np.arange(rows, dtype=np.int32), np.arange(rows, dtype=np.int32)[:, None]
    caches = [(np.zeros((rows, 16, each.kv_heads, each.head_size), "bfloat16"),) * 2 for each in layers]
    layout = CacheLayout(tuple(layers), (np.dtype("bfloat16"),) * len(layers), is_stacked=False)
    return PagedKV(caches, DecodeBatch(lengths, lengths, lengths, table), layout, Operators(None))


def only_run(platform, step, *arguments):
    lowered = jax.jit(ops.fuse(step)).trace(*arguments).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("custom_call @infiniops_") == 1
    (run,) = runs_of(lowered)
    return run


@pytest.mark.parametrize("model_type", FAMILIES)
def test_taking_streams_changes_no_step_of_the_run(tmp_path, model_type, platform):
    edit_config(tmp_path, **CONFIG | {"head_dim": 64, "model_type": model_type})
    model = read_model(ModelFiles(tmp_path))
    weights = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, "bfloat16"), model.parameters(1))
    arguments = weights, np.int32([5]), np.int32([0]), decode_kv(model.kv_layers, 1)
    with_streams = only_run(platform, lambda *each: model.forward_with_streams(*each, (0, 1, 2)), *arguments)
    assert with_streams == only_run(platform, model.forward, *arguments)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_heads_pass_is_one_run(tmp_path, form, rows, platform):
    folder = write_checkpoint(tmp_path / "target", **MINICPM if form.startswith("minicpm") else {})
    target, draft = load_pair(folder, write_head(tmp_path / "head", folder, form, head_dim=64), "bfloat16")
    head, tokens = draft.model, np.arange(rows, dtype=np.int32)

    def step(their_weights, weights, streams, tokens, kv):
        lender, states = Target(target.model, their_weights), head.from_target(weights, streams)
        states, kv = head.forward(weights, lender, tokens, states, tokens, kv)
        return states, ops.argmax(head.logits(weights, lender, states), -1), kv

    streams = [np.zeros((rows, 96), "bfloat16")] * (len(head.target_layers) or 1)
    run = only_run(
        platform, step, target.weights, draft.weights, streams, tokens, decode_kv(head.kv_layers, rows)
    )
    assert run[-1].operator == "argmax"


def test_a_pass_that_only_stores_keys_runs_no_mlp(tmp_path, platform):
    folder = write_checkpoint(tmp_path / "target")
    head = write_head(
        tmp_path / "head", folder, "eagle3", head_dim=64, fc_norm=True, **{LAYER_IDS: [0, 1, 2]}
    )
    (target, (head, weights, _)), tokens = load_pair(folder, head, "bfloat16"), np.int32([0, 1])

    def step(their_weights, weights, streams, tokens, kv):
        states = head.from_target(weights, streams)
        return head.forward(weights, Target(target.model, their_weights), tokens, states, tokens, kv)[1]

    streams = [np.zeros((2, 96), "bfloat16")] * 3
    run = only_run(platform, step, target.weights, weights, streams, tokens, decode_kv(head.kv_layers, 2))
    assert [each.operator for each in run].count("gemm") == 2
