"""Nodes whose results have a rank that depends on the run, such as a Squeeze without axes.

Ranks are static, so the converter of such a node asks a `Question`. The node and those that read from it are then only
rehearsed, once for each answer, until a result has one form whatever the answer. That result is a view of what went in,
or else a branch that holds those nodes. Answers under which a node is invalid are ruled out by a run-time check.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opsetc.errors import LimitError, ModelError
from opsetc.graph import Dim, Node, Value, dims, require, vector
from opsetc.graph.dims import Atom, Formula
from opsetc.graph.nodes import Assert, ancestors, objects
from opsetc.graph.subgraph import assume_that, keep_checks
from opsetc.graph.tracing import Check, current_trace, named, rehearsal
from opsetc.relay_ops.core.control_flow import branch
from opsetc.relay_ops.core.shapes import View, drop_axes, reshape
from opsetc.relay_ops.opset.shapes import Identity, Reshape, SqueezeV0, Unsqueeze

MOST_CASES = 32  # of one node

Answers: TypeAlias = Mapping[Formula, bool]
Convert: TypeAlias = Callable[["Case", list[Any]], Sequence[Any]]  # a node's results, from its inputs


@dataclass(frozen=True)
class Question:
    """Whether `condition` holds, asked by the node `name`, which is a `kind`."""

    condition: Formula
    usual: bool  # the answer to assume, if one must be
    name: str
    kind: str
    outcome: str = ""  # what it leads to, for an error

    def assumed(self) -> bool:
        with named(self.name, self.kind):
            message = f"these inputs give its result another rank than was compiled{self.outcome}"
            assume_that(self.condition if self.usual else 1 - self.condition, message)
        return self.usual


class _Undecided(Exception):
    """Stops a conversion, so that it is done once for each answer."""

    def __init__(self, question: Question) -> None:
        self.question = question


class _RuledOut(Exception):
    """An earlier node is invalid under these answers."""


@dataclass(frozen=True)
class Case:
    """The answers under which one node is converted. The default stands for what encloses the main graph."""

    answers: Answers = field(default_factory=dict)
    start: int | None = None  # the serial at which the node began
    rehearsals: list[range] = field(default_factory=list)  # the serials of the values that are in no graph

    def known(self, dim: Dim) -> Dim:
        """`dim`, given the answers."""
        return _given(dim, self.answers)

    def choose(self, condition: Dim, usual: bool, kind: str) -> bool:
        """Whether `condition` holds, for a node of that kind whose rank depends on it."""
        if not isinstance(condition, Formula):
            return bool(condition)
        return self.answer(Question(condition, usual, current_trace().node_name, kind))

    def answer(self, question: Question) -> bool:
        if dims.is_static(known := self.known(question.condition)):
            return bool(known)
        if self.start is None:
            return _last_resort(question)
        if self.can_name(question.condition):
            raise _Undecided(question)
        return question.assumed()

    def is_real(self, value: Value) -> bool:
        """Whether `value` was in the graph before the node began."""
        return value.serial < (self.start or 0) and not any(value.serial in x for x in self.rehearsals)

    def can_name(self, *sizes: Dim) -> bool:
        return all(atom.source and self.is_real(atom.source.value) for atom in dims.symbols(*sizes))

    def squeezed(self, x: Value, declared_rank: int | None = None) -> Value:
        """`x` without its axes of size 1."""
        usual = declared_rank == sum(dims.equal(size, 1) == 0 for size in x.shape)
        ones = [self.choose(dims.equal(size, 1), usual, "Squeeze") for size in x.shape]
        return drop_axes(x, ones, sum(ones))


def _last_resort(question: Question) -> bool:
    """No option could settle a size that depends on the data, so a model with one is not refused."""
    sources = [atom.source for atom in dims.symbols(question.condition) if atom.source]
    if any(question.kind == "Squeeze" if x.is_element else x.value.node for x in sources):
        return question.assumed()
    is_size = dims.is_size(question.condition)
    cause = f"whether {question.condition}" if is_size else "its condition"
    remedy = "fix that size with `shapes`, or " if is_size else ""
    with named(question.name, question.kind):
        raise ModelError(
            f"the rank of its result depends on {cause}{question.outcome}; ranks must be known when compiling, so "
            f"{remedy}end the model before this node with `outputs`"
        )


def _given(dim: Dim, answers: Answers) -> Dim:
    if not answers or not isinstance(dim, Formula):
        return dim
    if dim in answers:
        return int(answers[dim])
    values: dict[Atom, Dim] = {}
    for condition, holds in answers.items():
        if atom := dims.as_atom(condition) or dims.as_atom(1 - condition):
            values[atom] = int(holds == (atom.dim == condition))
            if atom.kind == "zero" and values[atom]:
                offset = dict(dims.terms(atom.arguments[0])).get((), 0)
                if size := dims.as_atom(atom.arguments[0] - offset):
                    values[size] = -offset
    return dims.substitute(dim, values)


@dataclass(frozen=True)
class _Leaf:
    answers: Answers
    results: Sequence[Any]
    sinks: Sequence[Value]  # those of this node, and of the waiting nodes before it


@dataclass(frozen=True)
class _Fork:
    question: Question
    sides: Mapping[bool, _Tree]


_Tree: TypeAlias = _Leaf | _Fork | ModelError | None  # None where an earlier node is invalid


@dataclass(eq=False)
class _Waiting:
    """A node that has only been rehearsed."""

    convert: Convert
    inputs: list[Any]
    case: Case
    tree: _Tree = None
    results: Sequence[Any] | None = None  # once it is in the graph itself


@dataclass(frozen=True)
class Uncertain:
    """Stands for a result whose form depends on the answers."""

    node: _Waiting
    index: int


def made(x: Any) -> Any:
    """What `x` stands for, if its node has been put in the graph since."""
    return x.node.results[x.index] if isinstance(x, Uncertain) and x.node.results is not None else x


class Ranks:
    """Converts the nodes of one graph. `outer` is the case of the node that holds it."""

    def __init__(self, outer: Case | None = None) -> None:
        self._outer = outer or Case()
        self._answers = dict(self._outer.answers)  # that hold from here on
        self.has_forked = False

    def apply(self, convert: Convert, inputs: Sequence[Any]) -> Sequence[Any]:
        """A node's results. These and its inputs may be `Uncertain`; `convert` sees none that is."""
        inputs = [self.current(x) for x in inputs] if self.has_forked else list(inputs)
        node = _Waiting(convert, inputs, Case(self._answers, next(dims.serials), self._outer.rehearsals))
        uncertain = [x for x in inputs if isinstance(x, Uncertain)]
        if not uncertain:
            trace = current_trace()
            assert trace.checks is not None and trace.sinks is not None
            counts = len(trace.checks), len(trace.sinks)
            try:
                return convert(node.case, inputs)
            except _Undecided:
                del trace.checks[counts[0] :], trace.sinks[counts[1] :]
        self.has_forked = True
        one_too_many = None
        try:
            node.tree = self._explored(node, dict(self._answers), iter(range(MOST_CASES - 1)))
        except _Undecided as stop:
            one_too_many = stop.question
        node.case.rehearsals.append(range(node.case.start or 0, next(dims.serials)))
        if one_too_many:
            if not uncertain:
                self._answers[one_too_many.condition] = self._outer.answer(one_too_many)
            return self.apply(convert, [*map(self.settled, inputs)])
        self._rule_out_failures(node)
        results = [Uncertain(node, i) for i in range(max(len(leaf.results) for leaf in self._leaves(node.tree)))]
        return self._merged(results, at_any_cost=False) or list(map(self.current, results))

    def current(self, x: Any) -> Any:
        """What `x` stands for, if only one case is left of it."""
        if isinstance(x, Uncertain) and x.node.results is None and len(leaves := self._leaves(x.node.tree)) == 1:
            self._answers.update(leaves[0].answers)
            for node, results in self._converted(x.node, self._answers).items():
                node.results = results
        return made(x)

    def settled(self, x: Any, what: str = "a later tensor", declared_rank: int | None = None) -> Any:
        """`x` in one form, as an output needs it. What that takes is asked of the enclosing node."""
        while isinstance(x := self.current(x), Uncertain):
            if merged := self._merged([x], at_any_cost=True):
                return merged[0]
            fork = self._open_fork(x.node.tree)
            assert fork
            forms = {side: [leaf.results[x.index] for leaf in self._leaves(fork.sides[side])] for side in fork.sides}
            ranks = {side: [getattr(form, "rank", -1) for form in forms[side]] for side in forms}
            usual = next((side for side in forms if declared_rank in ranks[side]), fork.question.usual)
            outcome = f", and {what} is then {forms[True][0]} or {forms[False][0]}"
            question = replace(fork.question, usual=usual, outcome=outcome)
            self._answers[question.condition] = self._outer.answer(question)
        return x

    # Rehearsing

    def _explored(self, node: _Waiting, answers: Answers, tries: Iterator[int]) -> _Tree:
        case, sinks = replace(node.case, answers=answers), list[Value]()

        def rehearsed(x: Any) -> Any:
            if not isinstance(x, Uncertain):
                return x
            tree = x.node.tree
            while isinstance(tree, _Fork):
                if not dims.is_static(holds := case.known(tree.question.condition)):
                    raise _Undecided(tree.question)
                tree = tree.sides[bool(holds)]
            if not isinstance(tree, _Leaf):
                raise _RuledOut
            sinks.extend(tree.sinks)
            return tree.results[x.index]

        try:
            with rehearsal():
                results = node.convert(case, [*map(rehearsed, node.inputs)])
                keep_checks()
                return _Leaf(answers, results, list(dict.fromkeys([*sinks, *(current_trace().sinks or ())])))
        except _RuledOut:
            return None
        except LimitError:
            raise
        except ModelError as error:
            return error
        except _Undecided as stop:
            question = stop.question
            if next(tries, None) is None:
                raise
        sides = (question.usual, not question.usual)
        return _Fork(question, {x: self._explored(node, {**answers, question.condition: x}, tries) for x in sides})

    def _rule_out_failures(self, node: _Waiting) -> None:
        def failures(tree: _Tree, path: Dim) -> Iterator[tuple[ModelError, Dim]]:
            if isinstance(tree, ModelError):
                yield tree, path
            elif isinstance(tree, _Fork):
                for side, subtree in tree.sides.items():
                    holds = tree.question.condition if side else 1 - tree.question.condition
                    yield from failures(subtree, dims.all_of(path, holds))

        found = list(failures(node.tree, 1))
        if not self._leaves(node.tree):
            raise found[0][0] if found else ModelError("whatever rank its inputs have, an earlier node is invalid")
        for error, path in found:
            assert isinstance(node.tree, _Fork)
            with named(node.tree.question.name, node.tree.question.kind):
                assume_that(1 - path, f"these inputs give its result a rank that a later node does not take: {error}")

    def _sides(self, fork: _Fork) -> list[_Tree]:
        holds = _given(fork.question.condition, self._answers)
        return [tree for side, tree in fork.sides.items() if not dims.is_static(holds) or side == holds]

    def _leaves(self, tree: _Tree) -> list[_Leaf]:
        """The valid cases that can still arise."""
        if isinstance(tree, _Fork):
            return [leaf for side in self._sides(tree) for leaf in self._leaves(side)]
        return [tree] if isinstance(tree, _Leaf) else []

    def _open_fork(self, tree: _Tree) -> _Fork | None:
        """The first fork that has valid cases on both sides."""
        while isinstance(tree, _Fork):
            if len(sides := [side for side in self._sides(tree) if self._leaves(side)]) == 2:
                return tree
            (tree,) = sides
        return None

    # Joining the cases

    def _converted(self, last: _Waiting, answers: Answers) -> dict[_Waiting, Sequence[Any]]:
        """Convert `last` in earnest, and the waiting nodes before it."""
        found, pending = set(), [last]
        while pending:
            if (node := pending.pop()) not in found and node.results is None:
                found.add(node)
                pending += (x.node for x in node.inputs if isinstance(x, Uncertain))
        converted: dict[_Waiting, Sequence[Any]] = {}
        for node in sorted(found, key=lambda node: node.case.start or 0):
            inputs = [
                (x.node.results or converted[x.node])[x.index] if isinstance(x, Uncertain) else x for x in node.inputs
            ]
            converted[node] = node.convert(replace(node.case, answers=answers), inputs)
        return converted

    def _merged(self, wanted: Sequence[Uncertain], at_any_cost: bool) -> list[Value] | None:
        """Results of one node, for all cases. Unless `at_any_cost`, later nodes must lose no size by it."""
        node = wanted[0].node if wanted else None
        if not node or len(leaves := self._leaves(node.tree)) < 2:
            return None

        def common(sizes: Sequence[Dim]) -> Dim | None:
            """One of the sizes that is right in every case."""
            for size in filter(node.case.can_name, sizes):
                if all(_given(size, x.answers) == _given(own, x.answers) for x, own in zip(leaves, sizes)):
                    return size
            return None

        makers: list[Callable[[], Value] | None] = []
        shapes = []
        for x in wanted:
            forms = [leaf.results[x.index] for leaf in leaves]
            if not all(isinstance(y, Value) and (y.rank, y.dtype) == (forms[0].rank, forms[0].dtype) for y in forms):
                return None
            axes = list(zip(*(form.shape for form in forms)))
            shapes.append(shape := list(map(common, axes)))
            is_lossy = any(size is None and any(map(node.case.can_name, axis)) for size, axis in zip(shape, axes))
            is_known = [form.foldable or form.symbolic is not None for form in forms]
            sizes = [size for size in shape if size is not None]
            if len(sizes) < len(shape):
                makers.append(None)
            elif all(is_known) and all(form.could_hold_dims for form in forms):
                elements = [common(column) for column in zip(*(form.ints() for form in forms))]
                table = objects(elements).reshape(forms[0].shape)
                makers.append(None if None in elements else partial(vector, table, forms[0].dtype))
            elif all(form.foldable and np.array_equal(form.array(), forms[0].array()) for form in forms):
                makers.append(forms[0].folded)
            else:
                makers.append(_as_view(forms, leaves, node.case, sizes))
            if not at_any_cost and (is_lossy or (any(is_known) and not makers[-1])):
                return None
        if all(makers):
            return [make() for make in makers if make]

        def emitted(tree: _Tree) -> list[Value]:
            if fork := self._open_fork(tree):
                then, otherwise = (partial(emitted, fork.sides[side]) for side in (True, False))
                return branch(vector(fork.question.condition, "bool"), then, otherwise)
            results = self._converted(node, self._leaves(tree)[0].answers)[node]
            return [results[x.index] for x in wanted]

        return [
            reshape(value, [own if size is None else size for own, size in zip(value.shape, shape)])
            for value, shape in zip(emitted(node.tree), shapes)
        ]


def _as_view(
    forms: Sequence[Value], leaves: Sequence[_Leaf], case: Case, shape: Sequence[Dim]
) -> Callable[[], Value] | None:
    """What makes the result without a branch, if every case only gives one tensor another shape."""
    sources = set()
    checks: list[tuple[_Leaf, Node, Check]] = []
    for form, leaf in zip(forms, leaves):
        nodes = ancestors([form, *leaf.sinks], stop=case.is_real)
        for node in nodes:
            nodes += ancestors(node.expansion or (), stop=lambda value: value.serial < node.serial)  # noqa: B023
            checks += ((leaf, node, check) for check in node.checks)
        while not case.is_real(form) and isinstance(form.op, View | Reshape | SqueezeV0 | Unsqueeze | Identity):
            form = form.inputs[0]
        sources.add(form)
        if any(not isinstance(sink.op, Assert) or sink.op.is_assumption for sink in leaf.sinks):
            return None
    source = sources.pop()
    if sources or not case.is_real(source) or not case.can_name(*(check.condition for _, _, check in checks)):
        return None

    def make() -> Value:
        for leaf, node, (condition, message) in checks:
            if _given(condition, leaf.answers) != 1:
                elsewhere = (1 - asked if answer else asked for asked, answer in leaf.answers.items())
                with named(node.name, node.op.name):
                    require(dims.any_of(condition, *elsewhere), message)
                    keep_checks()
        return reshape(source, shape)

    return make
