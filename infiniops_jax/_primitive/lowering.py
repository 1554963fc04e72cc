"""Lowers a call: to its provider's code on one device, and to a call on each shard over several."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from infiniops_jax import providers
from infiniops_jax._primitive import auto_partitioning, sharding
from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.jax_internals import Lowering


def lower(application: Application, on_shard: sharding.ShardRule, lowering: Lowering) -> Sequence[Any]:
    if _is_for_the_compiler(application, lowering):
        # Chosen here as well as for each shard, since an error inside the compiler loses its type.
        provider = providers.choose(application.call, lowering.platform)
        return auto_partitioning.lower(application, on_shard, provider.name, lowering)
    if sharding.is_explicitly_sharded(application):
        run = functools.partial(_run_on_explicit_shards, on_shard, lowering.result_types)
    else:
        run = functools.partial(_run_provider, lowering.platform)
    return lowering.lower(lambda *arrays: run(application.with_arrays(arrays)))


def is_partitioned(application: Application, lowering: Lowering) -> bool:
    """Whether the call is yet to be sharded over devices."""
    return _is_for_the_compiler(application, lowering) or sharding.is_explicitly_sharded(application)


def _is_for_the_compiler(application: Application, lowering: Lowering) -> bool:
    mesh = sharding.mesh_of(application)
    return bool(lowering.platform and (mesh.empty or mesh.auto_axes) and lowering.can_partition)


def _run_provider(platform: str | None, application: Application) -> Sequence[jax.Array]:
    if (
        application.operator.runs_as
    ):  # Chosen here, so that an error or a warning has the name that was called.
        chosen = dataclasses.replace(
            application, implementation=providers.choose(application.call, platform).name
        )
        return chosen.bind_inner(*application.given.values())
    # Under `shard_map`, a provider's loops need their carries to vary as their bodies do.
    call = application.with_arrays(sharding.vary_alike(list(application.given.values()))).call
    return providers.choose(call, platform).run(call)


def _run_on_explicit_shards(
    on_shard: sharding.ShardRule, types: Sequence[Any], application: Application
) -> Sequence[jax.Array]:
    mesh, axes = sharding.mesh_of(application), sharding.NamedAxes(application)
    split = axes.choose_split(sharding.explicit_specs(application), mesh)
    specs = tuple(sharding.spec_of(names, split) for names in axes.operands.values())
    on_shards = jax.shard_map(
        lambda *shards: list(on_shard(application.with_arrays(shards), split)),
        mesh=mesh,
        in_specs=specs,
        out_specs=[sharding.spec_of(names, split) for names in axes.results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.reshard(list(application.given.values()), [NamedSharding(mesh, spec) for spec in specs])
        return jax.reshard(on_shards(*arrays), [result.sharding for result in types])
