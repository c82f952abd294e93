"""Finding the Reshapes in which a dynamic size of 0 must be able to copy an axis.

Allowing for it hides the sizes of the result from later ops, so `Reshape` rules it out by a check. Nearly always that
loses nothing, since the copied size would not fit the elements, or some later node.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Node, Value, constant, dims, parameter
from opsetc.graph.dims import Atom
from opsetc.graph.tracing import rehearsal, without_rewriting
from opsetc.relay_ops.core.control_flow import attempt
from opsetc.relay_ops.opset.shapes import Reshape

TRIAL_SIZE = 64  # of the sizes that are not made small
LEAST_WEIGHTS = 1024  # of a layer that must not be slowed for the sake of an empty tensor


def copying_reshapes(graph: Graph) -> set[Node]:
    """Those whose check refuses sizes on which the whole graph is valid, unless a large layer follows."""
    before_layers: set[Value] = set()
    found = set()
    is_valid: dict[frozenset[tuple[Atom, Dim]], bool] = {}
    for node in reversed(graph.nodes):
        is_layer = any(x.foldable and x.rank > 1 and dims.certain(x.size >= LEAST_WEIGHTS) for x in node.inputs)
        if is_layer or not before_layers.isdisjoint(node.outputs):
            before_layers.update(node.inputs)
        elif isinstance(node.op, Reshape) and node.op.special_zero:
            for trial in _refused_trials(node):
                if (key := frozenset(trial.items())) not in is_valid:
                    is_valid[key] = _is_valid(graph, trial)
                if is_valid[key]:
                    found.add(node)
                    break
    return found


def _refused_trials(node: Node) -> Iterator[Mapping[Atom, Dim]]:
    """Values for the node's symbols, of which one is 0 or 1, that fail its checks although it takes them as numbers."""
    x, shape = node.inputs
    atoms = sorted(dims.symbols(*x.shape, *shape.ints()), key=lambda atom: atom.serial) if node.checks else []
    for trial in ({**dict.fromkeys(atoms, TRIAL_SIZE), atom: small} for atom in atoms for small in (0, 1)):
        if not all(dims.substitute(check.condition, trial) for check in node.checks):
            sizes, target = ([dims.substitute(size, trial) for size in sizes] for sizes in (x.shape, shape.ints()))
            with rehearsal(), without_rewriting():
                outcome = attempt(lambda: node.op(parameter(sizes, x.dtype), constant(target, "int64")))  # noqa: B023
            if not isinstance(outcome, ModelError):
                yield trial


def _is_valid(graph: Graph, trial: Mapping[Atom, Dim]) -> bool:
    """A size that depends on the data cannot be tried, and is taken to be possible."""
    inputs = dims.symbols(*(size for x in graph.parameters for size in x.shape))
    sizes = dict.fromkeys(inputs, TRIAL_SIZE) | dict(trial)
    if not trial.keys() <= inputs:
        return True

    def infer() -> list[Value]:
        arguments = [parameter([dims.substitute(size, sizes) for size in x.shape], x.dtype) for x in graph.parameters]
        return Graph(graph.parameters, graph.results).inline(*arguments)

    with rehearsal(), without_rewriting():
        return not isinstance(attempt(infer), ModelError)
