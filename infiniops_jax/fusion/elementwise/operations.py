"""The equations that the elementwise kernels compute, and each one's operations in float32."""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from infiniops_jax.fusion.jaxprs import Atom, has_static_shapes
from infiniops_jax.fusion.views import MAX_RANK, is_identity

Term: TypeAlias = Var | float

_DTYPES = frozenset(np.dtype(name) for name in ("float32", "float16", "bfloat16", "bool"))
_LARGEST_POWER = 64  # So that one equation always fits in a program.

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS = ("neg", "abs", "square", "sqrt", "rsqrt", "exp", "logistic", "tanh", "erf", "erfc")
# The primitives that are one operation. A bool is 0 or 1, so logic is arithmetic.
_OPERATION_NAMES = {
    **{name: name for name in ("add", "sub", "mul", "div", "max", "min", *_FUNCTIONS)},
    **{"add_any": "add", "and": "min", "or": "max", "xor": "ne"},
    **{"select_n": "select", "broadcast_in_dim": "move"},
}
_PRIMITIVES = {*_OPERATION_NAMES, *_COMPARISONS, "convert_element_type", "integer_pow", "clamp", "not"}


class Operation(NamedTuple):
    """`result = name(*operands)`. Besides the kernels' instructions, the name may be `move`."""

    result: Var
    name: str
    operands: tuple[Term, ...]


def is_elementwise_primitive(equation: JaxprEqn) -> bool:
    """Whether the kernels have its primitive, at least for some dtypes."""
    return equation.primitive.name in _PRIMITIVES


def is_elementwise(equation: JaxprEqn) -> bool:
    """Whether the kernels compute it."""
    if not is_elementwise_primitive(equation):
        return False
    types: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(each.dtype in _DTYPES and each.ndim <= MAX_RANK for each in types):
        return False
    name, params = equation.primitive.name, equation.params
    axes = list(params.get("broadcast_dimensions", ()))
    return (
        has_static_shapes(equation)
        and axes == sorted(axes)
        and params.get("accuracy") is None
        and (name != "select_n" or len(equation.invars) == 3)
        and (name != "integer_pow" or abs(params["y"]) <= _LARGEST_POWER)
    )


def is_broadcast(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and is_elementwise(equation)


def operations_of(equation: JaxprEqn) -> list[Operation]:
    """The last one makes the equation's result."""
    operations: list[Operation] = []

    def add(name: str, *operands: Term) -> Var:
        operations.append(Operation(Var(jax.core.ShapedArray((), np.float32)), name, operands))
        return operations[-1].result

    def rounded(term: Term, like: Atom) -> Term:
        dtype = dtype_of(like)
        return add(f"round_{dtype.name}", term) if dtype.itemsize == 2 else term

    def compared(atom: Atom) -> Term:
        """As the plain function sees it. More digits could change the answer."""
        return rounded(atom, atom) if isinstance(atom, Var) else _term(atom)

    def power(base: Term, exponent: int) -> Term:
        if exponent < 2:
            return base if exponent else 1.0
        square = add("square", power(base, exponent // 2))
        return add("mul", square, base) if exponent % 2 else square

    name, (result,), terms = equation.primitive.name, equation.outvars, list(map(_term, equation.invars))
    value: Term
    if is_identity(equation):
        value = terms[0]
    elif name in _COMPARISONS:
        value = add(name, *map(compared, equation.invars))
    elif name == "convert_element_type" and dtype_of(result) == np.bool_:
        value = add("ne", compared(equation.invars[0]), 0.0)
    elif name == "convert_element_type":
        value = rounded(terms[0], result)
    elif name == "integer_pow":
        value = power(terms[0], abs(equation.params["y"]))
        value = add("div", 1.0, value) if equation.params["y"] < 0 else value
    elif name == "clamp":
        least, middle, most = terms
        value = add("min", add("max", middle, least), most)
    elif name == "not":
        value = add("eq", terms[0], 0.0)
    else:
        value = add(_OPERATION_NAMES[name], *terms)
    return [*operations, Operation(result, "move", (value,))]


def dtype_of(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _term(atom: Atom) -> Term:
    return float(np.asarray(atom.val, dtype_of(atom))) if isinstance(atom, Literal) else atom
