"""What the engine asks of an EAGLE head."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from infiniops_jax.engine.protocol import KVLayer


class Target(NamedTuple):
    """The model that is drafted for. A head may borrow its `embed` and its `logits`."""

    model: Any
    weights: Any


@runtime_checkable
class EagleHead(Protocol):
    """A few layers that guess a token from the token before it and the state that this came from.

    Its row `i` has the state of position `i` and token `i + 1`, and predicts token `i + 2`. The caller
    does that shift. Like a model, it holds no parameters, and has `shard` for tensor parallelism.
    """

    @property
    def kv_layers(self) -> Sequence[KVLayer]: ...

    @property
    def target_layers(self) -> tuple[int, ...]:
        """It reads the residual streams that enter these. With none, it reads the target's `hidden`."""

    def from_target(self, weights: Any, streams: Sequence[jax.Array]) -> jax.Array:
        """The `[T, width]` states for `forward`, from those streams, or from `[hidden]`."""

    def forward(
        self,
        weights: Any,
        target: Target,
        tokens: jax.Array,
        states: jax.Array,
        positions: jax.Array,
        kv: Any,
    ) -> tuple[jax.Array, Any]:
        """The states that stand in for the target's at the next positions, and the last `kv`."""

    def logits(self, weights: Any, target: Target, states: jax.Array) -> jax.Array:
        """Over its own vocabulary, from what `forward` gave."""

    def target_ids(self, weights: Any) -> jax.Array | None:
        """The target's int32 id for each token of its vocabulary. `None` if the two are the same."""
