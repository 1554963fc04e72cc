"""Random programs of the operators, with views, elementwise work, writes in place and foreign operations."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

PAGE_SIZE, SEQUENCE_PAGES, POSITIONS = 4, 3, 40
ACTIVATIONS = {
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "soft_cap": lambda x: 2 * jnp.tanh(x / 2),
}


class Program:
    """`program(ops, inputs, caches)` gives `(outputs, searches, activations, caches)`.

    A seed fixes all of it. Each search is some logits, their argmax and its log-probability. `activations`
    has the inputs and results of each of `ACTIVATIONS`. Nothing reads those results, whose last bits
    depend on who computes them. Caches are arrays or Refs.
    """

    def __init__(self, seed, ops):
        self.seed, self.inputs, self.caches = seed, [], []
        jax.eval_shape(lambda: _Builder(seed, ops, self.inputs, self.caches, draws=True).build())

    def __call__(self, ops, inputs, caches):
        return _Builder(self.seed, ops, list(inputs), list(caches), draws=False).build()


class _Builder:
    def __init__(self, seed, ops, inputs, caches, draws):
        self.ops, self.given, self.draws = ops, {"input": inputs, "cache": caches}, draws
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice(["bfloat16", "bfloat16", "float16"])
        self.rows = self.random.choice([1, 1, 1, 2, 3, 9, 20, 70])
        self.taken = dict.fromkeys(self.given, 0)
        self.values, self.searches, self.caches, self.layouts = [], [], [], []
        self.activations = {name: [] for name in ACTIVATIONS}

    def build(self):
        self.values.append(self.normal(self.rows, 64))
        moves = [self.norm, self.add_norm, self.linear, self.mlp, self.attention, self.attention]
        moves += [self.view, self.view, self.foreign, self.own_weight, self.copy, self.look_up, self.search]
        moves += [self.arithmetic, self.arithmetic, self.selection, self.identity, self.call, self.activation]
        for _ in range(self.random.randint(4, 14)):
            self.random.choice(moves)()
        kept = [value for value in self.values[:-1] if self.chance(0.3)]
        arrays = [cache for cache in self.caches if not isinstance(cache, jax.Ref)]
        return [*kept, self.values[-1]], self.searches, self.activations, arrays

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def take(self, draw, kind="input"):
        if self.draws:
            self.given[kind].append(draw())
        self.taken[kind] += 1
        array = self.given[kind][self.taken[kind] - 1]
        return jnp.asarray(array) if self.draws else array

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=None, kind="input"):
        return self.take(lambda: self.numbers.normal(mean, scale, shape).astype(dtype or self.dtype), kind)

    def indices(self, low, high, *shape):
        return self.take(lambda: self.numbers.integers(low, high, shape, np.int32))

    def recent(self):
        return self.values[-1] if self.chance(0.7) else self.random.choice(self.values)

    def norm_weight(self, x):
        if self.chance(0.2):
            return 1 + self.normal(x.shape[-1], scale=0.2).astype("float32")
        return self.normal(x.shape[-1], scale=0.2, mean=1) if self.chance(0.8) else None

    def norm(self):
        x = self.recent()
        self.values.append(self.ops.rms_norm(x, self.norm_weight(x)))

    def add_norm(self):
        x = self.recent()
        x = self.ops.rms_norm(x, self.norm_weight(x)) if self.chance(0.3) else x
        residual = self.random.choice([value for value in self.values if value.shape == x.shape])
        residual = residual if self.chance(0.7) else self.normal(*x.shape)
        self.values += reversed(self.ops.fused_add_rms_norm(x, residual, self.norm_weight(x)))

    def product(self, x, width):
        k, trans_b = x.shape[-1], self.chance(0.7)
        shape, layer = (width, k) if trans_b else (k, width), None
        if self.chance(0.3):
            weight = self.normal(2, *shape, scale=k**-0.5)
            weight, layer = (weight[1], None) if self.chance() else (weight, self.indices(0, 2))
        else:
            weight = self.normal(*shape, scale=k**-0.5)
        bias = self.normal(width, scale=0.3) if self.chance(0.3) else None
        return self.ops.gemm(x, weight, bias, trans_b=trans_b, layer=layer)

    def linear(self):
        self.values.append(self.product(self.recent(), self.random.choice([24, 64, 64, 200, 1096])))

    def mlp(self):
        self.random.choice([self.norm, self.add_norm])()
        both = self.product(self.values[-1], 2 * self.random.choice([12, 64, 136]))
        gate = self.random.choice([self.ops.silu_and_mul, self.ops.gelu_and_mul, self.ops.gelu_tanh_and_mul])
        self.values += [both] * self.chance(0.2) + [gate(both)]

    def own_weight(self):
        """A gemm whose weight, norm weight or bias comes from the operator just before."""
        x, width = self.recent(), self.random.choice([16, 64])
        weight = self.ops.rms_norm(self.normal(width, x.shape[-1]), None)
        if self.chance():
            x = self.ops.rms_norm(x, weight[0])
        bias = self.ops.rms_norm(self.normal(width), None) if self.chance(0.3) else None
        self.values.append(self.ops.gemm(x, weight, bias, alpha=x.shape[-1] ** -0.5, trans_b=True))

    def view(self):
        x = self.recent()
        width = x.shape[-1]
        views = [lambda: x[:, None].squeeze(1), lambda: x.reshape(1, -1).reshape(x.shape)]
        if width >= 24:
            views += [
                lambda: x[:, 8:],
                lambda: x[:, 3:19],
                lambda: x[:, :16:2],
                lambda: jnp.split(x, [8], 1)[0],
            ]
        if width % 16 == 0:
            views += [
                lambda: x.reshape(-1, 2, width // 2)[:, 1],
                lambda: jnp.unstack(x.reshape(-1, 2, width // 2), axis=1)[0],
            ]
            views += [lambda: x.reshape(self.rows, -1, 16)[..., 8:].reshape(self.rows, -1)]
        self.values.append(self.random.choice(views)())

    def foreign(self):
        x = self.recent() if self.chance(0.7) else self.normal(self.rows, 32)
        self.values.append(self.random.choice([jnp.sort, lambda x: x[::-1], lambda x: x[:, ::-1]])(x))

    def operand_for(self, x):
        """Another value, a row, a column or a scalar."""
        if self.chance(0.4):
            return self.random.choice([value for value in self.values if value.shape == x.shape])
        if self.chance(0.2):
            return x[:, :1]
        return self.normal(*self.random.choice([x.shape[1:], (len(x), 1), ()]), scale=0.3, mean=0.7)

    def arithmetic(self):
        """Each step is exact in float32 or has one rounding, so all correct compilers give the same bits."""
        x = self.recent()
        for _ in range(self.random.randint(1, 3)):
            function = self.random.choice([jnp.add, jnp.subtract, jnp.multiply])
            other = self.operand_for(x).astype("float32") if self.chance(0.8) else 0.75
            x = function(x.astype("float32"), other).astype(x.dtype)
        self.values.append(x)

    def selection(self):
        """Each choice is continuous, or a flipped rounding on a GPU could change a whole value."""
        x = self.recent()
        other, mask = self.operand_for(x), self.indices(0, 3, len(x), 1)
        choices = [jax.nn.relu, jnp.abs, jnp.negative, lambda x: jnp.clip(x, -1, 1)]
        choices += [lambda x: jnp.where(x < other, x, other), lambda x: jnp.where(mask > 0, x, 0)]
        self.values.append(self.random.choice(choices)(x))

    def identity(self):
        choices = [jax.lax.stop_gradient, jnp.copy, lambda x: checkpoint_name(x, "kept")]
        self.values.append(self.random.choice(choices)(self.recent()))

    def call(self):
        """Some moves inside `checkpoint` or `custom_jvp`."""
        count = len(self.values)

        def body(*values):
            outer, self.values = self.values, list(values)
            for move in self.random.choices([self.norm, self.mlp, self.arithmetic, self.foreign], k=2):
                move()
            made, self.values = self.values[count:], outer
            return made

        if self.chance():
            self.values += jax.checkpoint(body)(*self.values)
        else:
            function = jax.custom_jvp(body)
            function.defjvp(lambda *_: NotImplemented)  # No test differentiates these programs.
            self.values += function(*self.values)

    def activation(self):
        name, x = self.random.choice(list(ACTIVATIONS)), self.recent()
        result = ACTIVATIONS[name](x.astype("float32")).astype(x.dtype)
        self.activations[name].append((x, self.ops.copy(result, result)))

    def copy(self):
        out = self.recent()
        source = self.random.choice([value for value in self.values if value.shape == out.shape])
        self.values.append(self.ops.copy(source[-1] if self.chance(0.3) else source, out))

    def look_up(self):
        table = self.recent() if self.chance() else self.normal(11, 40)
        self.values.append(self.ops.embedding(self.indices(0, len(table), self.rows), table))

    def search(self):
        logits = self.ops.copy(x := self.recent(), jnp.zeros(x.shape, jnp.float32))
        self.searches.append((logits, self.ops.argmax(logits, -1), jax.nn.log_softmax(logits).max(-1)))

    def attention(self):
        ops, rows, pages = self.ops, self.rows, self.rows * SEQUENCE_PAGES
        if not self.layouts or self.chance():
            self.layouts.append((self.random.choice([1, 2]), self.random.choice([16, 32, 72, 128])))
            self.caches += [self.normal(pages, PAGE_SIZE, *self.layouts[-1], kind="cache") for _ in "kv"]
        (kv_heads, size), caches = self.layouts[-1], self.caches[-2:]
        heads = kv_heads * self.random.choice([1, 3])
        packed = self.product(self.recent(), (heads + 2 * kv_heads) * size).reshape(rows, -1, size)
        q, k, v = jnp.split(packed, [heads, heads + kv_heads], axis=1)
        if self.chance():
            q, k = (ops.rms_norm(x, self.norm_weight(x)) for x in (q, k))
        if self.chance(0.8):
            angles = self.normal(POSITIONS, self.random.choice([16, size]), scale=0.6, dtype="float32")
            q, k = ops.rotary_embedding(self.indices(0, POSITIONS, rows), q, k, size, angles, self.chance())
        self.values += [k.reshape(rows, -1)] * self.chance(0.15)

        table = self.take(lambda: self.numbers.permutation(pages).reshape(rows, -1).astype(np.int32))
        lengths = self.indices(0, PAGE_SIZE * SEQUENCE_PAGES, rows)
        if self.chance(0.2):  # Then attention may not read them early.
            lengths = ops.copy(lengths, self.indices(-9, 99, rows))
        if self.chance(0.7):
            results = ops.flash_attn_with_kvcache(
                q[:, None], *caches, k[:, None], v[:, None], cache_seqlens=lengths, block_table=table
            )
            out, *written = results if isinstance(results, tuple) else [results]
        else:
            slots = self.take(lambda: self.numbers.permutation(pages * PAGE_SIZE)[:rows].astype(np.int32))
            written = ops.reshape_and_cache_flash(k, v, *caches, slots)
            bounds = np.arange(rows + 1), 7 * np.arange(rows + 1), 1, 7
            out = ops.flash_attn_varlen_func(q, *written or caches, *bounds, block_table=table)
        self.caches[-2:] = written or caches
        self.values.append(out.reshape(rows, -1))
