"""`flash_attn_func` and its gradients, against the references for the same sequences packed."""

from functools import partial

import jax
import numpy as np
import pytest

from infiniops_jax import FallbackWarning, flash_attn_func, providers
from support.attention_gradients import GradientCase, as_batch, as_packed, gradients_of
from support.hlo import custom_calls, makers_of

pytestmark = pytest.mark.attention


def batch_of(batch, queries, keys, **options):
    return GradientCase((queries,) * batch, (keys,) * batch, padding=(0, 0, 0), **options)


CASES = {
    "causal": batch_of(2, 140, 140, causal=True, head_size=128),
    "more keys": batch_of(
        3, 33, 150, window_size=(40, 7), alibi="per sequence", softcap=4.0, lse=True, junk=1
    ),
    "more queries": batch_of(2, 70, 20, causal=True, alibi="per head", kv_heads=1, dtype="float16", lse=True),
    "no keys": batch_of(2, 5, 0, lse=True),
    "no queries": batch_of(2, 0, 5, lse=True),
}


@pytest.mark.parametrize("name", [pytest.param("causal", marks=pytest.mark.smoke), *list(CASES)[1:]])
def test_results_and_gradients(run, limits, name):
    case = limits.fit_gradients(CASES[name])
    packed, arguments = case.arguments(), as_batch(case)
    case.check(as_packed(run(partial(gradients_of, flash_attn_func), **arguments)))

    for each in (packed, arguments):
        del each["dout"], each["dlse"], each["deterministic"]
    out, lse, probabilities = run(flash_attn_func, **arguments, return_attn_probs=True)
    assert lse.shape == (len(case.queries), case.heads, case.queries[0])
    results = *as_packed([out]), np.concatenate(lse, 1), probabilities
    limits.check_varlen(results, **packed, return_attn_probs=True)


def test_a_batch_of_no_sequences(run, normal):
    q = normal("float16", 0, 5, 2, 64)
    assert [x.shape for x in run(partial(gradients_of, flash_attn_func), q, q, q, q)] == [q.shape] * 3


@pytest.mark.providers("cpu", "cuda")
def test_each_pass_is_one_kernel_and_copies_nothing(implementation):
    q, k = (jax.ShapeDtypeStruct((3, 50, heads, 64), "float16") for heads in (4, 2))
    function = partial(gradients_of, flash_attn_func, implementation=implementation)
    compiled = jax.jit(function).lower(q, k, k, q).compile()
    names = (f"infiniops_{implementation}_flash_attn_{name}" for name in ("varlen_func", "backward"))
    assert custom_calls(compiled) == dict.fromkeys(names, 1)
    assert not [each for each in makers_of(compiled, [q.shape, k.shape]) if "custom-call" not in each]


X = np.ones((2, 3, 4, 8), "float16")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": X[0]}, ValueError, r"`q` must be \[2, seqlen_q, heads, 8\], got \[3, 4, 8\]"),
        ({"q": X[:1]}, ValueError, r"`q` must be \[2, seqlen_q, heads, 8\], got \[1, 3, 4, 8\]"),
        ({"k": X[0], "v": X[0]}, ValueError, r"`k` must be \[batch, seqlen_k, kv_heads, head_size\]"),
        ({"v": X[:, :2]}, ValueError, r"`v` must be \[2, 3, 4, 8\]"),
        ({"q": X[:, :, :3]}, ValueError, "the heads of `q` must be a multiple of the 4 KV heads, got 3"),
        ({"q": X.astype("float32")}, TypeError, "`q` must be float16, got float32"),
        ({"k": X.astype("float8_e5m2")}, TypeError, "`k` must be float32 or float16 or bfloat16"),
        ({"dropout_p": 0.1}, ValueError, "`dropout_p` must be 0, got 0.1"),
        ({"deterministic": "yes"}, TypeError, "`deterministic` must be a bool"),
        ({"alibi_slopes": np.ones(3, "float32")}, ValueError, r"`alibi_slopes` must be \[4\] or \[2, 4\]"),
        (
            dict.fromkeys("qkv", X.astype("float32")) | {"implementation": "flash_attn"},
            RuntimeError,
            "the flash_attn provider cannot run this call: it takes float16 and bfloat16",
        ),
    ],
)
def test_errors_have_its_name(changes, error, message):
    with pytest.raises(error, match=f"^flash_attn_func: {message}"):
        flash_attn_func(**dict.fromkeys("qkv", X) | changes)


def test_too_many_tokens():
    x = jax.ShapeDtypeStruct((2**16, 2**15, 1, 8), "float16")
    with pytest.raises(ValueError, match="at most 2147483647 tokens, got 2147483648"):
        jax.eval_shape(flash_attn_func, x, x, x)


@pytest.mark.providers("cpu")
def test_a_provider_that_declines_says_so_once_and_by_its_name(implementation, monkeypatch):
    monkeypatch.setattr(providers, "_warned", set())
    monkeypatch.setattr(providers.CPU, "declines", lambda _: "it is busy")
    with pytest.raises(RuntimeError, match=r"^flash_attn_func: the cpu provider cannot run this call"):
        flash_attn_func(X, X, X, softcap=7.0, implementation=implementation)
    with pytest.warns(FallbackWarning, match="^Running flash_attn_func as plain") as caught:
        np.testing.assert_array_equal(flash_attn_func(X, X, X, softcap=7.0), X)
    assert len(caught) == 1
