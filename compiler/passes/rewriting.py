"""The one kind of pass: copy a graph, and let rules replace nodes as they are made.

A rule gets a new node, and returns the values that replace its outputs, or a `Skip`. The nodes that a rule makes go
through the rules in turn, so each rule must leave less for the rules to do. Rules that undo each other are a bug, which
`RewriteLoop` reports. Only a `climbing` rule has as much to do as the graph is long, and so has a budget.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeAlias

from opsetc.dtypes import HALF_FLOATS
from opsetc.graph import Graph, Node, Operation, OpKind, Value, dims, require, vector
from opsetc.graph.nodes import Assert, Dims, ancestors
from opsetc.graph.subgraph import Visit
from opsetc.graph.tracing import Check, Rewriter
from opsetc.relay_ops.kernel.tensor import is_small_constant
from opsetc.schedules import Backend

# A constant that is far larger than what it is made from, such as a broadcast, is cheaper to compute than to load.
FOLD_ANYTHING_BYTES = 1 << 16
FOLD_GROWTH = 8
LONGEST_CLIMB = 12  # without a limit, every op could climb the whole of a long chain, in quadratic time
DEEPEST_NESTING = 48  # of rules; only a loop gets this far, and it should not be Python's stack that says so


@dataclass(slots=True)
class Skip:
    """Why a rule leaves a node as it is. It is false, so a rule's helpers can return one in place of what they seek."""

    reason: str  # about the node, as in "its weights are not constant"; a literal, since most are never read

    def __bool__(self) -> Literal[False]:
        return False


class Declined(NamedTuple):
    pass_name: str
    node_name: str
    op_name: str
    rule_name: str
    reason: str


class RewriteLoop(RuntimeError):
    """Rules keep rewriting what they have made. It is a bug in them, and not in the model."""

    def __init__(self, rules: Sequence[Rule], op: Operation) -> None:
        names = ", ".join(dict.fromkeys(rule.__name__ for rule in rules))
        super().__init__(f"these rules rewrite a {op.name} in a loop: {names}")


@dataclass(frozen=True)
class Context:
    """What a pass and its rules may know beyond the graph."""

    backend: Backend
    pass_name: str = ""
    declined: list[Declined] | None = None  # filled in, for whoever wants the reasons
    half_types: Mapping[str, str] = field(default_factory=dict)  # of the model's f16 and bf16 nodes, by their names
    readers: Counter[Value] = field(default_factory=Counter)  # how many each value of the new graph will have
    running: list[Rule] = field(default_factory=list)  # each rule was set off by a node that the one before it made

    def has_one_reader(self, value: Value) -> bool:
        """Whether only the node being rewritten reads `value`, so that a rule can absorb its producer for free."""
        return self.readers[value] <= 1


Rule: TypeAlias = Callable[[Node, Context], Value | Sequence[Value] | Skip]

_TOO_FAR = Skip(f"it has already moved past {LONGEST_CLIMB} nodes, which is the limit")


def climbing(rule: Rule) -> Rule:
    """Mark a rule that moves an op ahead of its producer, or absorbs that producer, and may then meet the next."""

    @wraps(rule)
    def within_budget(node: Node, context: Context) -> Value | Sequence[Value] | Skip:
        return _TOO_FAR if len(context.running) > LONGEST_CLIMB else rule(node, context)

    return within_budget


class Pass:
    """Every pass also expands composite ops that no template takes whole, folds constants and shares equal nodes."""

    def __init__(self) -> None:
        self._rules: list[tuple[tuple[type[Operation], ...], Rule]] = []

    def rule(self, *roots: type[Operation]) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            self._rules.append((roots, function))
            return function

        return register

    def rules_for(self, op: Operation) -> list[Rule]:
        return [rule for roots, rule in self._rules if isinstance(op, roots)]

    def __call__(self, graph: Graph, context: Context, visit: Visit | None = None) -> Graph:
        context = replace(context, readers=Counter(), running=[])
        return graph.copy(visit, Rewriter(_Run(self, context).apply, context.readers))


@dataclass(slots=True)
class _Made:
    depth: int  # how many rules were running when the op was applied
    outputs: tuple[Value, ...] | None = None  # None while rules still work on it


class _Run:
    """One pass over one graph."""

    def __init__(self, rules: Pass, context: Context) -> None:
        self._pass, self._context = rules, context
        self._rules: dict[type[Operation], list[Rule]] = {}
        self._made: dict[Hashable, _Made] = {}

    def apply(self, op: Operation, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if not (op.pure and any(not x.foldable for x in inputs)):  # only these are sure to belong to one graph
            return self._simplified(op, inputs)
        key = (op, *map(_identity, inputs))
        made = self._made.setdefault(key, new := _Made(len(self._context.running)))  # hashing is slow, so only once
        if made is new:
            try:
                made.outputs = self._simplified(op, inputs)
            except BaseException:  # an expansion may catch the error, and try another way
                del self._made[key]
                raise
        if made.outputs is None:
            raise RewriteLoop(self._context.running[made.depth :], op)
        return made.outputs

    def _simplified(self, op: Operation, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if op.dequantizes and all(x.foldable for x in inputs) and (weights := Node(op, inputs).outputs[0]).quantized:
            return (weights.folded(),)
        if op.op_kind is OpKind.COMPOSITE and not op.schedule:
            return op.decompose(inputs) or ()
        node = Node(op, inputs)
        # Rules may look at a composite op that has a template, but not at one that stands for a change of type.
        if node.expansion is not None and (
            op.op_kind is not OpKind.COMPOSITE
            or node.outputs[0].foldable
            or any(x.dtype in HALF_FLOATS for x in inputs)
        ):
            return node.op.decompose(inputs) or ()
        if not isinstance(op, Assert):  # a rule may remove the node, but what it requires still holds
            for check in node.checks:
                require(*check)
        if (outputs := _folded(node)) is not None or (outputs := self._rewritten(node)) is not None:
            return outputs
        if node.expansion is not None:
            if not self._context.backend.template_for(node) or (checks := _checks_of_expansion(node)) is None:
                return node.op.decompose(inputs) or ()
            for check in checks:
                require(*check)
        return node.outputs

    def _rewritten(self, node: Node) -> tuple[Value, ...] | None:
        """What the first rule that does not decline gives."""
        op, context = node.op, self._context
        if type(op) not in self._rules:
            self._rules[type(op)] = self._pass.rules_for(op)
        for rule in self._rules[type(op)]:
            if len(context.running) >= DEEPEST_NESTING:
                raise RewriteLoop(context.running, op)
            context.running.append(rule)
            try:
                result = rule(node, context)
            finally:
                context.running.pop()
            if not isinstance(result, Skip):
                return (result,) if isinstance(result, Value) else tuple(result)
            if context.declined is not None:
                context.declined.append(Declined(context.pass_name, node.name, op.name, rule.__name__, result.reason))
        return None


def _checks_of_expansion(node: Node) -> list[Check] | None:
    """What a composite op's parts require, which its template leaves out. None if only they can check it."""
    checks: list[Check] = []
    for inner in ancestors(node.expansion or (), stop=lambda value: value.serial < node.serial):
        if (nested := _checks_of_expansion(inner)) is None:
            return None
        checks += [*inner.checks, *nested]
    atoms = dims.symbols(*(check.condition for check in checks))
    is_hidden = any(atom.source and atom.source.value.serial > node.serial for atom in atoms)
    return None if is_hidden or node.sinks else checks


def scalar_of(value: Value) -> Any:
    """The number in a constant of one element, or None."""
    return value.array().ravel()[0] if value.foldable and value.size == 1 else None


def _identity(value: Value) -> Hashable:
    return (value.type, value.array().tobytes()) if is_small_constant(value) else value


def _folded(node: Node) -> tuple[Value, ...] | None:
    """Constants or sizes in place of a new node. No one else has seen it, so this may still change it."""
    first = node.outputs[0] if node.outputs else None
    if all(value.foldable for value in node.outputs):
        budget = max(FOLD_ANYTHING_BYTES, FOLD_GROWTH * sum(x.nbytes for x in node.inputs if x.is_static))
        if all(not value.is_static or value.nbytes <= budget for value in node.outputs):
            constants = tuple(value.folded() for value in node.outputs)
            node.outputs = ()  # with no cycle, its arrays are freed without waiting for the collector
            return constants
        for value in node.outputs:
            value.foldable = False
    elif first and first.symbolic is not None and not isinstance(node.op, Dims):
        # Arithmetic on sizes needs no kernels: the driver works it out.
        is_data = any(atom.source and atom.source.is_element for atom in dims.symbols(*first.symbolic.flat))
        return None if is_data else (vector(first.symbolic, first.dtype),)
    return None
