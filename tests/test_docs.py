"""The manual's code runs, and its signatures and provider table are those of the code."""

import inspect
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import infiniops_jax as ops

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    return [code for given, code in fenced if given == language]


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "page",
    [
        "porting.md",
        "in-place.md",
        "fuse.md",
        "folds.md",
        "quantized-weights.md",
        "quantization.md",
        "models.md",
        "sampling.md",
        "batching.md",
        "speculation.md",
        "own-model.md",
        "training.md",
    ],
)
def test_a_pages_code_runs(implementation, page, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    if page == "sampling.md":
        pytest.importorskip("llguidance")
    code = [
        block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(checkpoint))
        for block in blocks(page, "python")
    ]
    assert code
    names = {}
    for block in sorted(code, key=lambda block: "flax" in block):
        if "flax" in block:  # It may not import for a while after a release of JAX.
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), names)


def bare_signature(function):
    parameters = list(inspect.signature(function).parameters.values())
    assert function in (ops.fuse, ops.quantize) or parameters.pop().name == "implementation"
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return f"{function.__name__}{inspect.Signature(bare)}"


def test_the_reference_has_every_signature():
    documented = re.sub(r"\n +", " ", "".join(blocks("operators.md", ""))).splitlines()
    functions = filter(inspect.isfunction, (getattr(ops, name) for name in ops.__all__))
    assert sorted(documented) == sorted(map(bare_signature, functions))


def ones(*shape, dtype="bfloat16"):
    return np.ones(shape, dtype)


def attention(dtype="bfloat16", head_size=64, cache_dtype=None, **options):
    q, cache = ones(1, 1, 2, head_size, dtype=dtype), ones(1, 4, 2, head_size, dtype=cache_dtype or dtype)
    bounds = np.array([0, 1])
    return [
        partial(ops.flash_attn_with_kvcache, q, cache, cache, **options),
        partial(ops.flash_attn_varlen_func, q[0], cache[0], cache[0], bounds, bounds, 1, 1, **options),
    ]


def derivative(call):
    q, *others = call.args
    return lambda **options: jax.jvp(lambda q: call.func(q, *others, **options), [q], [q])


def gradient(call):
    q, *others = call.args
    return lambda **options: jax.grad(lambda q: call.func(q, *others, **call.keywords, **options).sum())(q)


def gemm(rows, depth=8, width=8, dtype="bfloat16", trans_b=True, layer=None):
    shape = (*([] if layer is None else [1]), *((width, depth) if trans_b else (depth, width)))
    a, b = ones(rows, depth, dtype=dtype), ones(*shape, dtype=dtype)
    return partial(ops.gemm, a, b, trans_b=trans_b, layer=layer)


def quantized_gemm(rows, format, dtype="bfloat16", width=8, depth=32):
    def call(**options):
        weight = ops.quantize(ones(width, depth), format)
        return ops.gemm(ones(rows, depth, dtype=dtype), weight, trans_b=True, **options)

    return call


def experts(dtype="bfloat16", hidden=32, count=2, format=None):
    def call(**options):
        x, w1, w2 = (
            ones(*shape, dtype=dtype) for shape in [(1, hidden), (count, 16, hidden), (count, hidden, 8)]
        )
        w1 = ops.quantize(w1, format) if format else w1
        return ops.fused_experts(x, w1, w2, ones(1, 1), FIRST[None], **options)

    return call


def grouped(dtype="bfloat16", depth=8):
    mm = partial(ops.grouped_mm, ones(1, depth, dtype=dtype), ones(1, depth, 8, dtype=dtype), offs=FIRST)
    return [mm, experts(dtype, depth)]


X, TOKEN, FIRST = ones(1, 8), ones(1, 1, 8), np.array([0])
BATCH = partial(ops.flash_attn_func, *ones(3, 1, 1, 2, 64))
PAGED = partial(
    ops.flash_attn_varlen_func,
    ones(1, 2, 64),
    *ones(2, 1, 256, 2, 64),
    *np.array([[0, 1]] * 2),
    1,
    1,
    block_table=FIRST[None],
)
CALLS = {
    "The norms": [
        partial(ops.rms_norm, X, None),
        partial(ops.fused_add_rms_norm, X, X, None),
        partial(ops.rotary_embedding, FIRST, X, None, 8, X, True),
        partial(ops.silu_and_mul, X),
        partial(ops.argmax, X),
        partial(ops.sample, X, ones(2, dtype="uint32"), top_k=2, top_p=0.5),
        partial(ops.topk_softmax, X, 2),
    ],
    "`embedding`": [partial(ops.embedding, FIRST, X, max_norm=limit) for limit in (None, 1.0)],
    "`copy`": [partial(ops.copy, X.astype(dtype), X) for dtype in ("bfloat16", "float32")],
    "`reshape_and_cache_flash`": [
        partial(ops.reshape_and_cache_flash, TOKEN, TOKEN, *ones(2, 1, 1, 1, 8, dtype=dtype), FIRST, name)
        for dtype, name in (("bfloat16", "auto"), ("float8_e4m3fn", "fp8"))
    ],
    "16-bit attention": [
        BATCH,
        *attention(),
        *attention("float16", 8, window_size=(1, 1), softcap=9.0),
        *attention(alibi_slopes=ones(2, dtype="float32")),
    ],
    "Attention with a `tree_mask`": attention(tree_mask=ones(1, 1, dtype=bool))[:1],
    "Attention on fp8": [
        *attention(cache_dtype="float8_e5m2", k_scale=2.0),
        attention(block_table=FIRST[None])[0],
    ],
    "Attention in float32": attention("float32"),
    "Attention with a head size": attention(head_size=60),
    "`grad` of 16-bit attention": [gradient(attention()[1]), gradient(BATCH)],
    "`jvp` of attention": [
        *map(derivative, [*attention(), BATCH]),
        gradient(attention()[0]),
        gradient(PAGED),
    ],
    "16-bit `gemm` of up to 64": [
        gemm(1),
        gemm(64, width=5, dtype="float16"),
        gemm(1, width=12, trans_b=False),
    ],
    "16-bit `gemm` of up to 256": [gemm(256, layer=0), gemm(1, trans_b=False, layer=0)],
    "16-bit `gemm` of more rows, under": [
        ops.fuse(gemm(65)),
        gemm(257, layer=0),
        ops.fuse(gemm(65, width=8, trans_b=False)),
    ],
    "That, with": [ops.fuse(gemm(65, width=12, trans_b=False))],
    "16-bit `gemm` of more rows, with neither": [gemm(65)],
    "Those, if K": [gemm(1, depth=12), gemm(1, depth=12, trans_b=False, layer=0), gemm(65, depth=12)],
    "Any other `gemm`": [
        gemm(1, dtype="float32"),
        partial(ops.gemm, ones(8, 8), ones(8, 8), trans_a=True, trans_b=True),
        partial(ops.gemm, TOKEN, TOKEN, trans_b=True),
    ],
    "16-bit `gemm` on a `Q": [quantized_gemm(1, "int4", width=5, depth=12), quantized_gemm(300, "fp8")],
    "float32 `gemm` on a `Q": [quantized_gemm(1, "int4", "float32")],
    "16-bit `grouped_mm`": [*grouped(), experts(format="int4")],
    "Those in float32": [*grouped("float32"), *grouped(depth=12)],
    "`fused_experts` with over": [experts(hidden=8, count=4097)],
    "`fused_experts` on a `Q": [experts(hidden=40, format="fp8")],
    "An operand with more": [partial(ops.silu_and_mul, ones(*[2] * 9))],
}


def outcome(call, implementation):
    try:
        text = jax.jit(lambda: call(implementation=implementation)).lower().as_text()
    except RuntimeError as error:
        return "Declines" if "provider cannot run this call" in str(error) else str(error)
    except ValueError as error:
        return "Raises" if 'implementation="xla"' in str(error) else str(error)
    return "Kernel" if f"@infiniops_{implementation}_" in text else "XLA"


@pytest.mark.attention
def test_the_provider_table_is_what_the_code_does(implementation, on_hopper):
    table = (DOCS / "providers.md").read_text().partition("## What each supports")[2]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|"))
    for row, (start, calls) in zip(rows, CALLS.items(), strict=True):
        assert row[0].startswith(start)
        expected = row[header.index(f"`{implementation}`")]
        if expected == "Kernel on Hopper, else XLA":
            expected = "Kernel" if on_hopper else "XLA"
        assert [outcome(call, implementation) for call in calls] == [expected] * len(calls), row[0]
