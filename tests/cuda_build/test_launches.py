"""What the CUDA provider would launch on GPUs that are not here. It needs the module, and no GPU."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.ops.pick_tokens import OPTIONS, as_words, pick_tokens
from infiniops_jax.providers.cuda import CudaProvider
from support import draws
from support.attention_cases import KvcacheCase, VarlenCase

pytestmark = pytest.mark.skipif(providers.CUDA.module is None, reason="needs the CUDA module")

KB = 1024
# SMs, shared bytes of each, and whether the build has Hopper's kernels for it.
RTX_4090, A100, H100 = (128, 100 * KB, False), (108, 164 * KB, False), (132, 228 * KB, True)


@pytest.fixture
def launches(monkeypatch):
    """Makes `cuda` calls on CPU arrays, and returns the kernels that they launch."""
    dry_run = providers.CUDA.module.dry_run

    class DryRunProvider(CudaProvider):
        platform = "cpu"

        def target(self, operator):
            return f"dry_run_{operator}"

    provider = DryRunProvider()
    for operator, handler in (dry_run.handlers | {"run": dry_run.run_handler}).items():
        jax.ffi.register_ffi_target(provider.target(operator), handler, platform="cpu")
    monkeypatch.setitem(providers.PROVIDERS, "cuda", provider)
    monkeypatch.setitem(providers.NATIVE_TO, "cpu", provider)

    def launches_of(device, operator, *args, **kwargs):
        dry_run.start(*device)
        monkeypatch.setattr(provider, "_capabilities", lambda: [90 if device is H100 else 89])
        provider.architectures = ["80", "90a-real"]
        jax.clear_caches()  # A call's lowering depends on the GPU.
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(operator(*args, **kwargs, implementation="cuda"))
        return dry_run.launches()

    yield launches_of
    jax.clear_caches()


def most_shared(kernels):
    return max(kernel.shared_bytes for kernel in kernels)


def attention_calls(head_size):
    for fp8, softcap, dtype in itertools.product([None, "float8_e5m2"], [0.0, 9.0], ["float16", "bfloat16"]):
        shared = {"head_size": head_size, "fp8": fp8, "softcap": softcap, "dtype": dtype, "page_size": 7}
        yield ops.flash_attn_varlen_func, VarlenCase(lengths=((70, 1100), (1, 5)), **shared)
        for queries in (1, 40):
            yield (
                ops.flash_attn_with_kvcache,
                KvcacheCase(lengths=(1100,), queries=queries, new_tokens=1, **shared),
            )


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_attention_fits_99_kb_where_there_is_no_more(launches, head_size):
    for operator, case in attention_calls(head_size):
        assert 0 < most_shared(launches(RTX_4090, operator, **case.arguments())) <= 99 * KB, case


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_hopper_s_attention_takes_more_and_fits_too(launches, head_size):
    most = max(
        most_shared(launches(H100, operator, **case.arguments()))
        for operator, case in attention_calls(head_size)
    )
    assert 99 * KB < most <= 227 * KB


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("head_size", [8, 64, 128, 136, 256])
@pytest.mark.parametrize(("device", "least", "most"), [(RTX_4090, 64, 99), (A100, 96, 163), (H100, 160, 227)])
def test_attention_s_backward_pass_takes_four_launches_that_fit(
    launches, device, least, most, head_size, deterministic
):
    q, k = ones(2, 70, 6, head_size), ones(2, 300, 3, head_size)

    def gradient(implementation):
        attend = partial(ops.flash_attn_func, deterministic=deterministic, implementation=implementation)
        return jax.vjp(attend, q, k, k)[1](q)

    forward = launches(device, ops.flash_attn_func, q, k, k)
    planner, preparation, main, rounding = launches(device, gradient)[len(forward) :]
    assert planner.shared_bytes == preparation.shared_bytes == rounding.shared_bytes == 0
    assert least * KB < main.shared_bytes <= most * KB


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [1, 16, 17, 64, 256])
def test_gemm_fits_99_kb(launches, rng, rows, trans_b):
    a, b = draws.normal(rng, "bfloat16", rows, 256), draws.normal(rng, "bfloat16", 2, 256, 256)
    assert most_shared(launches(RTX_4090, ops.gemm, a, b, trans_b=trans_b, layer=1)) <= 99 * KB


@pytest.mark.parametrize("shape", [(1, 128_256), (2000, 9)])
def test_sample_takes_two_launches_and_has_its_workspace(launches, rng, shape):
    kernels = launches(RTX_4090, ops.sample, draws.normal(rng, "bfloat16", *shape), jax.random.key(0))
    assert [kernel.shared_bytes for kernel in kernels] == [0, 0]


def test_the_engine_s_sampler_takes_two_launches_and_has_its_workspace(launches):
    options = as_words(np.zeros(3, OPTIONS))
    assert len(launches(RTX_4090, pick_tokens, np.zeros((3, 128_256), np.float32), options)) == 2


@pytest.mark.parametrize("rows", [1, 2, 8, 64])
@pytest.mark.parametrize("k", [8, 4096, 8192])
def test_two_of_hopper_s_gemm_blocks_fit_an_sm(launches, rows, k):
    @ops.fuse
    def gated(x, weight, implementation):
        return ops.silu_and_mul(ops.gemm(ops.rms_norm(x, None), weight))

    assert 64 * KB < most_shared(launches(H100, gated, ones(rows, k), ones(k, 16))) <= 113 * KB


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [65, 200, 256, 1000])
def test_only_a_run_on_hopper_has_a_gemm_for_many_rows(launches, rows, trans_b):
    fused, a, b = ops.fuse(ops.gemm), ones(rows, 256), ones(256, 256)
    assert 200 * KB < most_shared(launches(H100, fused, a, b, trans_b=trans_b)) <= 227 * KB
    assert launches(RTX_4090, fused, a, b, trans_b=trans_b) == []
    assert launches(H100, ops.gemm, a, b, trans_b=trans_b) == []


@pytest.mark.parametrize(
    ("rows", "width", "takes_it"),
    [(33, 4096, True), (64, 4096, True), (32, 4096, False), (64, 4088, False), (64, 4100, False)],
)
def test_that_gemm_takes_fewer_rows_of_a_wide_result(launches, rows, width, takes_it):
    (kernel,) = launches(H100, ops.gemm, ones(rows, 64), ones(width, 64), trans_b=True)
    assert (kernel.shared_bytes > 200 * KB) == takes_it


def test_views_that_tma_cannot_load_are_copied_for_the_gemm_of_many_rows(launches):
    @ops.fuse
    def product(a, b, implementation):
        return ops.gemm(a[:, :50], b[:, 1:65])

    *copies, kernel = launches(H100, product, ones(3, 60, 256), ones(256, 72))
    assert len(copies) == 2
    assert kernel.shared_bytes > 200 * KB


def ones(*shape, dtype="bfloat16"):
    return jnp.ones(shape, dtype, device=jax.devices("cpu")[0])


@ops.fuse
def qwen3_layer(x, weight, caches, lengths, angles, implementation):
    def linear(x, width):
        return ops.gemm(x, weight[:width], trans_b=True)

    x, residual = ops.fused_add_rms_norm(x, x, weight[0])
    q, k, v = jnp.split(linear(x, 256).reshape(len(x), 1, 4, 64), [2, 3], axis=2)
    q, k = ops.rotary_embedding(
        lengths[:, None], ops.rms_norm(q, None), ops.rms_norm(k, None), 64, angles, True
    )
    x = ops.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    x, residual = ops.fused_add_rms_norm(linear(x.reshape(len(x), -1), 128), residual, weight[0])
    return linear(ops.silu_and_mul(linear(x, 256)), 128), residual


@pytest.mark.parametrize(
    ("device", "batch", "keys", "count", "early"),
    [
        (H100, 1, 256, 5, 5),
        (H100, 2, 256, 7, 5),
        (H100, 8, 256, 7, 5),
        (H100, 1, 4096, 6, 5),
        (H100, 64, 256, 7, 5),
        (H100, 400, 256, 8, 5),
        (RTX_4090, 1, 256, 5, 5),
        (RTX_4090, 64, 256, 8, 1),  # The tiled gemm reads nothing early.
    ],
)
def test_a_layer_s_launches(launches, device, batch, keys, count, early):
    """Attention that may be split adds the merge, and a second row the two norms."""
    arrays = ones(batch, 128), ones(256, 128), ones(batch, keys, 1, 64), ones(batch, dtype="int32")
    caches = [jax.new_ref(arrays[2]) for _ in "kv"]
    kernels = launches(device, qwen3_layer, *arrays[:2], caches, arrays[3], ones(9, 64, dtype="float32"))
    assert [kernel.dependent for kernel in kernels] == [False] + [device is H100] * (count - 1)
    assert sum(kernel.reads_early for kernel in kernels) >= early


@ops.fuse
def gemma3_layer(x, residual, weight, caches, indices, angles, decodes, implementation):
    """From the norm that ends the layer before."""
    scale = 1 + weight[0, :256].astype(jnp.float32)

    def linear(x, width):
        return ops.gemm(x, weight[:width, : x.shape[1]], trans_b=True)

    x, residual = ops.fused_add_rms_norm(ops.rms_norm(x, scale), residual, scale)
    q, k, v = jnp.split(linear(x, 1024).reshape(len(x), 4, 256), [2, 3], axis=1)
    q, k = ops.rotary_embedding(indices, ops.rms_norm(q, scale), ops.rms_norm(k, scale), 256, angles, True)
    if decodes:
        q = ops.flash_attn_with_kvcache(q[:, None], *caches, k[:, None], v[:, None], cache_seqlens=indices)
    else:  # Attention would read the caches next.
        ops.reshape_and_cache_flash(k, v, *caches, indices)
    x = ops.rms_norm(linear(q.reshape(len(x), -1), 256), scale)
    x, residual = ops.fused_add_rms_norm(x, residual, scale)
    return linear(ops.gelu_tanh_and_mul(linear(x, 512)), 256), residual


@pytest.mark.parametrize(
    ("device", "rows", "decodes", "count"),
    [
        (H100, 1, True, 5),
        (RTX_4090, 1, True, 5),
        (H100, 2, True, 7),
        (H100, 64, True, 7),
        (H100, 64, False, 7),
        (H100, 300, False, 7),
    ],
)
def test_a_gemma_layer_s_launches(launches, device, rows, decodes, count):
    """Above one row, each pair of norms is a kernel."""
    caches = [jax.new_ref(ones(rows, 32, 1, 256)) for _ in "kv"]
    arrays = ones(rows, 256), ones(rows, 256), ones(1024, 512), caches, ones(rows, dtype="int32")
    kernels = launches(device, gemma3_layer, *arrays, ones(9, 256, dtype="float32"), decodes)
    assert [kernel.dependent for kernel in kernels] == [False] + [device is H100] * (count - 1)
    assert sum(kernel.reads_early for kernel in kernels) == count - (not decodes)


@pytest.mark.parametrize(("reads_residual", "count"), [(False, 2), (True, 3)])
def test_no_fold_overwrites_what_it_reads(launches, reads_residual, count):
    @ops.fuse
    def norms(x, other, implementation):
        residual = ops.silu_and_mul(other)
        return ops.fused_add_rms_norm(
            ops.rms_norm(x, residual[0] if reads_residual else None), residual, None
        )

    assert len(launches(H100, norms, ones(9, 64), ones(9, 128))) == count


@pytest.mark.parametrize(
    ("norm_dtype", "gate", "count"),
    [
        ("bfloat16", ops.silu_and_mul, 1),
        ("float32", ops.silu_and_mul, 2),
        ("bfloat16", ops.gelu_and_mul, 1),
        ("float32", ops.gelu_tanh_and_mul, 2),
    ],
)
@pytest.mark.parametrize("trans_b", [False, True])
def test_a_gemm_folds_in_every_gate_and_no_float32_norm_weight(launches, trans_b, norm_dtype, gate, count):
    @ops.fuse
    def mlp(x, scale, weight, implementation):
        return gate(ops.gemm(ops.rms_norm(x, scale), weight, trans_b=trans_b))

    assert len(launches(H100, mlp, ones(1, 128), ones(128, dtype=norm_dtype), ones(128, 128))) == count


@pytest.mark.parametrize(
    ("format", "rows", "k", "count"),
    [
        (None, 1, 4096, 1),
        (None, 1, 4104, 2),
        (None, 2, 4096, 2),
        *((format, rows, k, 1) for format in ("int4", "fp8") for rows, k in [(3, 8192), (4, 6144)]),
        ("int4", 4, 8192, 2),
        ("fp8", 5, 4096, 2),
    ],
)
def test_a_norm_folds_only_where_that_is_faster(launches, format, rows, k, count):
    @ops.fuse
    def gated(x, weight, implementation):
        return ops.silu_and_mul(ops.gemm(ops.rms_norm(x, None), weight, trans_b=bool(format)))

    weight = quantized(format, 16, k) if format else ones(k, 16)
    assert len(launches(H100, gated, ones(rows, k), weight)) == count


@pytest.mark.parametrize(("norm_dtype", "count"), [("bfloat16", 1), ("float32", 3)])
def test_attention_folds_in_no_float32_norm_weight(launches, norm_dtype, count):
    @ops.fuse
    def attend(q, k, v, scale, caches, lengths, angles, implementation):
        q, k = ops.rms_norm(q, scale), ops.rms_norm(k, scale)
        q, k = ops.rotary_embedding(lengths[:, None], q, k, 64, angles, True)
        return ops.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)

    heads = ones(1, 1, 2, 64), ones(1, 1, 1, 64), ones(1, 1, 1, 64)
    caches = [jax.new_ref(ones(1, 256, 1, 64)) for _ in "kv"]
    tables = ones(1, dtype="int32"), ones(9, 64, dtype="float32")
    assert len(launches(H100, attend, *heads, ones(64, dtype=norm_dtype), caches, *tables)) == count


def verify_launches(launches, device, queries, group, keys=128, batch=3, size=128, **options):
    """How many the norms, RoPE and attention take, from flat tokens."""

    @ops.fuse
    def attend(packed, scale, caches, indices, angles, implementation):
        q, k, v = jnp.split(packed, [group, group + 1], axis=1)
        q, k = ops.rms_norm(q, scale), ops.rms_norm(k, scale)
        q, k = ops.rotary_embedding(indices["positions"], q, k, size, angles, True)
        q, k, v = (x.reshape(batch, queries, -1, size) for x in (q, k, v))
        places = {"cache_seqlens": indices["lengths"], "block_table": indices["table"]}
        return ops.flash_attn_with_kvcache(q, *caches, k, v, **places, causal=True, **options)

    shapes = {"positions": [batch * queries], "lengths": [batch], "table": [batch, keys // 16]}
    indices = {name: ones(*shape, dtype="int32") for name, shape in shapes.items()}
    caches = [jax.new_ref(ones(2, 16, 1, size)) for _ in "kv"]
    packed, angles = ones(batch * queries, group + 2, size), ones(9, size, dtype="float32")
    return len(launches(device, attend, packed, ones(size), caches, indices, angles))


@pytest.mark.parametrize("device", [H100, RTX_4090])
@pytest.mark.parametrize(("keys", "count"), [(128, 1), (4096, 2)])
@pytest.mark.parametrize(
    ("queries", "group", "has_tree"),
    [(4, 4, False), (4, 7, False), (8, 8, False), (2, 1, True), (16, 4, True)],
)
def test_a_verify_step_s_attention_is_one_launch_and_the_merge(
    launches, device, keys, count, queries, group, has_tree
):
    mask = {"tree_mask": np.tri(queries, dtype=bool)} if has_tree else {"window_size": (99, 0)}
    assert verify_launches(launches, device, queries, group, keys, **mask) == count


@pytest.mark.parametrize(
    ("queries", "changes", "count"),
    [
        (8, {"batch": 256}, 1),
        (8, {"batch": 7, "size": 64}, 1),
        (4, {"batch": 8, "size": 64}, 1),
        (8, {"batch": 8, "size": 64}, 4),
        (8, {"batch": 8, "size": 256}, 4),
        (4, {"num_splits": 1}, 4),
        (9, {}, 4),
    ],
)
def test_hopper_folds_a_verify_step_s_attention_where_that_is_faster(launches, queries, changes, count):
    assert verify_launches(launches, H100, queries, group=8, **changes) == count


@pytest.mark.parametrize("rows", [1, 8])
def test_weights_that_the_run_writes_are_not_read_early(launches, rows):
    @ops.fuse
    def products(x, weight, implementation):
        made = ops.silu_and_mul(weight)
        return [ops.gemm(x, each, trans_b=True) for each in (weight[:, :64], made, made[8:])]

    kernels = launches(H100, products, ones(rows, 64), ones(32, 128))
    assert [kernel.reads_early for kernel in kernels[1:]] == [True, False, False]


def quantized(format, width, k, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return ops.quantize(ones(width, k, dtype="float32"), format, **options)


@ops.fuse
def quantized_mlp(x, scale, gate_up, down, implementation):
    x, residual = ops.fused_add_rms_norm(x, x, scale)
    x = ops.silu_and_mul(ops.gemm(x, gate_up, trans_b=True))
    return ops.gemm(x, down, trans_b=True), residual


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 16, 32, 33, 300])
@pytest.mark.parametrize("device", [H100, RTX_4090])
def test_a_quantized_mlp_s_launches(launches, device, rows, format):
    """Above four rows the norm is a kernel. Rounding to fp8 is another, into which the norm folds."""
    options = {"activations": "fp8"} if format == "fp8" else {"group_size": 32}
    weights = quantized(format, 512, 512, **options), quantized(format, 512, 256, **options)
    kernels = launches(device, quantized_mlp, ones(rows, 512), ones(512), *weights)
    rounds = format == "fp8" and device is H100 and rows > 32
    assert len(kernels) == 2 + (rows > 4) + rounds
    assert all(kernel.reads_early for kernel in kernels)
    assert most_shared(kernels) <= device[1] - KB


def test_streaming_kernels_take_turns_at_just_over_half_of_the_shared_memory(launches):
    @ops.fuse
    def chain(x, weight, implementation):
        for _ in range(3):
            x = ops.gemm(x, weight, trans_b=True)
        return x

    kernels = launches(H100, chain, ones(1, 2176), quantized("int4", 2176, 2176))
    first, second, third = (kernel.shared_bytes + KB for kernel in kernels)
    assert first == third
    assert first + second <= H100[1] < 2 * first


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("rows", [33, 65, 129, 200])
def test_the_workspace_has_room_for_a_tile_that_is_higher_than_the_rows(launches, rows, group_size):
    weight = quantized("int4", 16_896, 128, group_size=group_size)
    (kernel,) = launches(H100, ops.gemm, ones(rows, 128), weight, trans_b=True)
    assert 150 * KB < kernel.shared_bytes <= 227 * KB


@ops.fuse
def experts_layer(x, router, w1, w2, implementation):
    x, residual = ops.fused_add_rms_norm(x, x, None)
    routing = ops.topk_softmax(ops.gemm(x, router, trans_b=True, layer=0), 8)
    return ops.fused_experts(x, w1, w2, *routing), residual


@pytest.mark.parametrize("format", [None, "int4", "fp8"])
@pytest.mark.parametrize(("tokens", "count"), [(1, 3), (2, 6), (16, 6), (17, 7), (256, 7), (257, 8)])
@pytest.mark.parametrize("device", [H100, RTX_4090])
def test_a_layer_of_experts_launches(launches, device, tokens, count, format):
    """One token folds the norm and needs no sorting. Up to 16 fold the router."""
    if device is RTX_4090 and tokens > 256:
        count -= 1  # The router's gemm is XLA's dot.
    weights = ones(16, 256, 128), ones(16, 128, 128)
    with jax.default_device(jax.devices("cpu")[0]):
        weights = [ops.quantize(each, format) if format else each for each in weights]
    kernels = launches(device, experts_layer, ones(tokens, 128), ones(1, 16, 128), *weights)
    assert len(kernels) == count
    assert most_shared(kernels) <= device[1] - KB
    # The first product waits for the routing, so the kernels after it need not.
    after_it = 1 if tokens == 1 else 2
    assert [kernel.reads_early for kernel in kernels[-after_it - 1 :]] == [False] + [True] * after_it


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [1, 100, 3000])
@pytest.mark.parametrize("device", [H100, RTX_4090])
def test_grouped_mm_takes_two_launches_and_fits(launches, device, rows, trans_b):
    arrays = ones(rows, 64), ones(8, 64, 64)
    kernels = launches(device, ops.grouped_mm, *arrays, offs=ones(8, dtype="int32"), trans_b=trans_b)
    assert len(kernels) == 2
    assert device[1] / 2 < most_shared(kernels) <= device[1] - KB
