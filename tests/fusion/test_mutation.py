"""What a fused function changes in Python objects is carried out, or refused."""

from collections import OrderedDict, deque
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

import infiniops_jax as ops


def numbers(tree):
    return jax.tree.map(int, tree)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_dicts_and_lists_change(wrap):
    @ops.fuse
    def function(state):
        state["b"] += 1
        state["layers"][0] = state.pop("gone")
        state["layers"] += [state["b"] * 2, 7]
        del state["stack"][1:]
        state["new"] = {"x": -state["b"]}

    def caller(one):
        layers = [one]
        state = {"b": one, "gone": 5 * one, "layers": layers, "stack": [one, one, one]}
        function(state)
        assert state["layers"] is layers
        assert list(state) == ["b", "layers", "stack", "new"]
        return state

    assert numbers(wrap(caller)(jnp.array(1))) == {
        "b": 2,
        "layers": [5, 4, 7],
        "stack": [1],
        "new": {"x": -2},
    }


def test_a_new_order_is_a_change():
    recent = OrderedDict(a=jnp.array(1), b=jnp.array(2))
    ops.fuse(lambda recent: recent.move_to_end("a"))(recent)
    assert list(recent.items()) == [("b", 2), ("a", 1)]


def test_an_object_that_is_passed_twice_is_one_and_the_rest_is_not_copied():
    def function(first, second):
        first["x"] += 1
        second[0]["x"] *= 10
        return first

    weight = jnp.ones(3)
    state = {"x": jnp.array(1), "weight": weight}
    assert ops.fuse(function)(state, (state,)) is state
    assert state["x"] == 20
    assert state["weight"] is weight


@dataclass
class Plain:
    total: jax.Array
    history: list

    @ops.fuse
    def add(self, x):
        self.history.append(self.total)
        self.total = self.total + x


@dataclass(slots=True)
class Slotted:
    total: jax.Array
    history: deque
    add = Plain.add


@jax.tree_util.register_dataclass
@dataclass
class Registered(Plain):
    pass


@pytest.mark.parametrize(("kind", "history"), [(Plain, list), (Slotted, deque), (Registered, list)])
def test_attributes_change(kind, history):
    state = kind(jnp.array(1), history())
    with jax.checking_leaks():
        state.add(jnp.array(2))
        state.add(jnp.array(3))
    assert numbers([state.total, *state.history]) == [6, 1, 3]


TOTAL = None


@pytest.mark.smoke
def test_state_that_the_function_closes_over_changes():
    last, caches = None, {"layers": [Plain(jnp.array(1), [])]}

    def remember(x):
        global TOTAL
        TOTAL = x

    @ops.fuse
    def function(x):
        nonlocal last
        caches["layers"][0].add(x)
        last = -x
        remember(caches["layers"][0].total)

    for x in (2, 3):
        function(jnp.array(x))
    assert numbers([last, TOTAL, caches["layers"][0].history]) == [-3, 6, [1, 3]]


@jax.tree_util.register_pytree_node_class
class Renaming:
    """Its copies keep their list under another name."""

    def __init__(self, name, items):
        setattr(self, name, list(items))

    def tree_flatten(self):
        return tuple(*vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls("copied", items)


@jax.tree_util.register_pytree_node_class
class Repacking:
    """It makes up a list when it is flattened, and a dict when it is put together."""

    def __init__(self, items, total):
        self.items, self.named = items, {"total": total}

    def tree_flatten(self):
        return (list(self.items), self.named["total"]), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_pytrees_own_containers_change():
    def function(tree):
        tree.items.append(-tree.items[0])
        tree.named["total"] += 1

    ops.fuse(function)(tree := Repacking([jnp.array(1)], jnp.array(5)))
    assert numbers([tree.items, tree.named]) == [[1, -1], {"total": 6}]


def fails(state, x):
    state.total = x
    raise KeyError("its own")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (fails, KeyError, "its own"),
        (
            lambda state, x: setattr(state, "total", Plain(x, [])),
            TypeError,
            "new `Plain`, which is no pytree",
        ),
        (
            lambda state, x: (setattr(state, "total", x), lambda: x),
            TypeError,
            "new `function`, which is no pytree",
        ),
    ],
)
def test_after_an_error_no_object_holds_a_tracer(function, error, message):
    state = Plain(jnp.array(1), [])
    with pytest.raises(error, match=message):
        ops.fuse(function)(state, jnp.array(2))
    assert (int(state.total), state.history) == (1, [])


def test_a_change_with_no_place_in_the_original_is_refused():
    with pytest.raises(TypeError, match="changed a `list` that exists only in a copy"):
        ops.fuse(lambda tree: tree.copied.clear())(Renaming("given", [jnp.array(1)]))


def test_changes_both_as_an_argument_and_by_closure_are_refused():
    state = {"x": jnp.array(1)}

    def function(argument):
        argument["x"] += 1
        state["x"] *= 10

    with pytest.raises(ValueError, match="changed one `dict` both as an argument and by another way"):
        ops.fuse(function)(state)
    assert int(state["x"]) == 1
