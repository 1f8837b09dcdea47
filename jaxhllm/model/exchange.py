"""A model in the forms that other programs read: a networkx graph and a UAI file."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from decimal import Context, Decimal
from itertools import combinations
from math import hypot, prod
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import Factors, constraints, unpack_tables
from jaxhllm.factors.terms import Term, in_order
from jaxhllm.io.archive import FilePath, replacing
from jaxhllm.model.nodes import columns_of
from jaxhllm.model.signs import signs
from jaxhllm.model.strengths import strengths
from jaxhllm.model.structure import scopes

if TYPE_CHECKING:
    import networkx

MAX_UAI_CELLS = 20_000_000
# In nats. A potential this far below its table's largest takes 4,300 digits to write.
MAX_UAI_RANGE = 10_000
# Below this, the exponential is no longer a float64 of full precision.
_SMALLEST_EXPONENT = -700


def to_networkx(
    variables: Variables, factors: Sequence[Factors], *, factor_nodes: bool = False
) -> networkx.Graph:
    """The Markov graph, in which columns are joined if a term or an impossible cell holds both.

    An edge has the pair's own `strength`, the highest `order` of what joins it, and a `weight`: the root
    of the summed squared strengths of all terms that hold the pair. `impossible` says whether an
    impossible cell does. Its `sign` is that of `Model.signs`.
    With `factor_nodes`, each term is instead a node, joined to its columns.

    >>> from jaxhllm.factors.tensors import pack_tables
    >>> variables = Variables(("a", "b", "c"), ((0, 1),) * 3)
    >>> list(to_networkx(variables, pack_tables([((0, 2), np.eye(2))])).edges(data="order"))
    [('a', 'c', 2)]
    """
    by_term, directions = strengths(variables, factors), signs(variables, factors)
    impossible = scopes(constraints(factors))
    terms = in_order(term for term in by_term.keys() | impossible if len(term) > 1)
    graph, columns = import_networkx().Graph(), len(columns_of(variables))
    # Attributes are plain scalars, because GraphML and GEXF hold nothing else.
    for place, (name, size) in enumerate(zip(variables.names, variables.sizes, strict=True)):
        graph.add_node(name, kind="column" if place < columns else "hidden", levels=size)

    for term in terms:
        names, strength, restricted = variables.named(term), by_term.get(term, 0.0), term in impossible
        if factor_nodes:
            if names in graph:
                raise ValueError(f"Column {names!r} has the name of a term's node. Rename it before fitting.")
            graph.add_node(names, kind="term", order=len(term), strength=strength, impossible=restricted)
            graph.add_edges_from(((names, name) for name in names), weight=strength)
            continue
        for pair in combinations(names, 2):
            if not graph.has_edge(*pair):
                graph.add_edge(
                    *pair, strength=strength if len(term) == 2 else 0.0, weight=0.0, impossible=False
                )
            edge = graph.edges[pair]
            edge.update(order=len(term), weight=hypot(edge["weight"], strength))
            edge.setdefault("sign", directions.get(term, 0))
            edge["impossible"] |= restricted
    return graph


def import_networkx() -> ModuleType:
    """networkx is optional, and slow to import."""
    try:
        import networkx
    except ImportError as error:
        raise ImportError("This needs networkx. Install it with: pip install networkx") from error
    return networkx


def write_uai(file: FilePath, variables: Variables, factors: Sequence[Factors]) -> None:
    """Write a Markov network in the UAI format. Columns and levels are numbered in the model's order.

    Each table is scaled so that its largest potential is 1, so no product of them overflows.
    """
    tables = _merged_tables(variables, factors)
    head = [
        ["MARKOV"],
        [len(variables)],
        variables.sizes,
        [len(tables)],
        *([len(scope), *scope] for scope in tables),
    ]
    with replacing(file) as stream:
        stream.write("".join(" ".join(map(str, line)) + "\n" for line in head).encode())
        for scope, table in tables.items():
            shifted = table - table.max()
            if (shifted[np.isfinite(table)] < -MAX_UAI_RANGE).any():
                raise ValueError(
                    f"The log-potentials of {variables.named(scope)} span more than {MAX_UAI_RANGE} nats, "
                    "too wide to write as potentials. Fit with a larger lam, or use model.save."
                )
            stream.write(f"\n{table.size}\n".encode())
            for row in shifted.reshape(-1, table.shape[-1]).tolist():
                stream.write((" ".join(map(_potential, row)) + "\n").encode())


def _merged_tables(variables: Variables, factors: Sequence[Factors]) -> dict[Term, Float[np.ndarray, " ..."]]:
    """One table per largest term. Large main effects and interactions then cancel before the exponential."""
    sizes = variables.sizes
    terms = scopes(factors) | {(variable,) for variable in range(len(sizes))}
    # pgmpy cannot read a variable that has no edge. A table that is flat along a partner changes nothing.
    joined = {variable for scope in terms if len(scope) > 1 for variable in scope}
    smallest = np.argsort(sizes, kind="stable")[:2].tolist()
    for alone in set(range(len(sizes))) - joined:
        terms.add(tuple(sorted({alone, smallest[-1] if alone == smallest[0] else smallest[0]})))

    # Each term's host is a largest term that contains it.
    hosts: dict[Term, Term] = {}
    largest: dict[int, list[Term]] = defaultdict(list)
    for scope in reversed(in_order(terms)):
        around = min((largest[variable] for variable in scope), key=len)
        hosts[scope] = next((other for other in around if set(scope) <= set(other)), scope)
        if hosts[scope] == scope:
            for variable in scope:
                largest[variable].append(scope)

    shapes = {host: [sizes[variable] for variable in host] for host in in_order(set(hosts.values()))}
    cells = sum(map(prod, shapes.values()))
    if cells > MAX_UAI_CELLS:
        raise ValueError(
            f"A UAI file lists every cell of every table: {cells:,} here, and the limit is "
            f"{MAX_UAI_CELLS:,}. Fit with a lower max_order, or use model.save."
        )
    tables = {host: np.zeros(shape) for host, shape in shapes.items()}
    for scope, table in unpack_tables(factors, sizes):
        host = hosts[scope]
        tables[host] += table.reshape([sizes[variable] if variable in scope else 1 for variable in host])
    return tables


def _potential(log_potential: float) -> str:
    """The exponential in plain digits, since pgmpy reads no exponent. Only minus infinity gives zero."""
    if log_potential < _SMALLEST_EXPONENT:
        return f"{Context(prec=17).exp(Decimal(log_potential)):f}"
    return np.format_float_positional(np.exp(log_potential), trim="-")
