"""Which nodes share a kernel, and why the others do not."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from opsetc.dtypes import BYTES, short_name
from opsetc.graph import Graph, Node, Shape, Value, dims
from opsetc.passes.rewriting import Skip
from opsetc.relay_ops.core.arithmetic import Subtract
from opsetc.relay_ops.core.conversion import Cast
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.movement import Concat, Expand, Take, Transpose
from opsetc.relay_ops.core.quantization import Dequantize, Quantize
from opsetc.relay_ops.core.shapes import View
from opsetc.schedules import Backend, Group
from opsetc.schedules.elementwise import takes_vectors
from opsetc.schedules.site import scattered_layout
from opsetc.schedules.strided_views import strided_view
from opsetc.schedules.template import Template

MOST_NODES = 48  # in one group; LLVM's time grows faster than the length of a kernel
LINE_BUFFER, MEMORY = {"algorithm": "line_buffer"}, {"algorithm": "memory"}  # what records may say of a `link_key`
_WIDENING = (Cast, Subtract, Dequantize)
_IN_MEMORY = Skip("it is an output or a variable, or the driver reads it for a size or a check")
_FULL = Skip(f"the kernel would have more than {MOST_NODES} nodes")


def fuse(graph: Graph, backend: Backend) -> dict[Node, Group]:
    """The groups, each under its last node. Nodes that the driver handles itself are in none."""
    return Fusion(graph, backend).groups


class Fusion:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._backend = backend
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        self._in_memory = {*graph.results, *graph.sinks, *filter(_is_read_by_driver, self._readers)}
        self._group_of: dict[Node, Group] = {}
        self._reasons: dict[Value, list[str]] = defaultdict(list)  # noted by each step that leaves a value in memory

        templates = {node: template for node in graph.nodes if (template := backend.template_for(node))}
        for node, template in templates.items():
            if template.pattern.has_epilogue:
                group = self._heavy_group(node, template)
                self._group_of.update(dict.fromkeys(group.nodes, group))
                group.nodes[:0] = self._viewed(group)
        for node, template in reversed(templates.items()):
            if node not in self._group_of:
                reader = self._group_that_inlines(node, template)
                if isinstance(reader, Skip):
                    for value in node.outputs:
                        self._reasons[value].append(reader.reason)
                    reader = Group(node, template, [])
                reader.nodes.insert(0, node)
                self._group_of[node] = reader
        groups = sorted(set(self._group_of.values()), key=lambda group: group.nodes[-1].serial)
        widenings = {
            x.outputs[0]: list(x.nodes) for x in groups if _widens_bytes(x) and x.outputs[0] not in self._in_memory
        }
        for group in groups:
            _repeat_widenings(group, widenings)
        self.runs = list(self._runs(groups))
        self.groups = {group.nodes[-1]: group for run in self.runs for group in self._chained(run)}

    def why_stored(self, value: Value) -> list[str]:
        """Why a value that no kernel hands on inside itself goes through memory."""
        if value in self._in_memory:
            return [_IN_MEMORY.reason]
        if value.node not in self._group_of:
            return ["a reshape only renames memory" if isinstance(value.op, View) else "it comes from no kernel"]
        return self._reasons[value]

    def _heavy_group(self, anchor: Node, template: Template) -> Group:
        absorbed = [
            x.node
            for position, x in enumerate(anchor.inputs)
            if x.node
            and x.node not in self._group_of
            and x not in self._in_memory
            and len(self._readers[x]) == 1
            and template.pattern.absorbs(anchor, position, x.node)
        ]
        epilogue = self._epilogue(anchor)
        group = Group(anchor, template, [*absorbed, anchor, *self._operand_nodes(epilogue), *epilogue])
        if isinstance(scatter := self._scatter(group), Skip):
            self._reasons[group.outputs[0]].append(scatter.reason)
        elif scatter:
            group.nodes += scatter
            self._reasons[group.outputs[0]].append("its kernel ends with a transpose, after which it can apply nothing")
        return group

    def _viewed(self, group: Group) -> list[Node]:
        """The nodes that the anchor addresses through. They keep their own groups, which run only for other readers."""
        anchor, views = group.anchor, group.template.pattern.views
        in_epilogue = {x.node for node in group.nodes if node is not anchor for x in node.inputs}

        def may_pass(position: int, node: Node) -> bool:
            return node not in self._group_of and node not in in_epilogue and views(anchor, position, node)

        found: set[Node] = set()
        for position, x in enumerate(anchor.inputs):
            view = strided_view(x, partial(may_pass, position))
            if not all(isinstance(node.op, View) for node in view.nodes):
                found.update(view.nodes)
                self._in_memory.add(view.source)
        return sorted(found, key=lambda node: node.serial)

    def _epilogue(self, anchor: Node) -> list[Node]:
        """The longest run of element-wise nodes after `anchor` that only its last output leaves."""
        shape, latest = anchor.outputs[0].shape, anchor.outputs[0]
        chain: list[Node] = []
        waiting: list[tuple[int, Node]] = []
        length, is_narrow = 0, False
        reason = ""  # why the run cannot be one node longer than `length`
        while latest not in self._in_memory:
            if len(chain) >= MOST_NODES or len(self._readers[latest]) > MOST_NODES:
                reason = reason or _FULL.reason
                break
            for reader in self._readers[latest]:
                if (reader.serial, reader) not in waiting:
                    heapq.heappush(waiting, (reader.serial, reader))
            if not waiting:
                break
            _, node = heapq.heappop(waiting)
            latest = node.outputs[0]
            if waiting:
                reason = reason or "it has several readers, which do not meet again in one element-wise result"
            if node in self._group_of:
                reason = reason or "its reader is already in the kernel of another operand"
                break
            if obstacle := _obstacle_to_vectors(node, shape, {anchor, *chain}):
                reason = reason or obstacle
                break
            chain.append(node)
            # Once the result is bytes, it goes to memory as that, unless it ends as floats that only one node reads.
            is_shared = isinstance(node.op, Dequantize) and len(self._readers[latest]) > 1
            if latest.dtype == "bool":
                reason = reason or "its reader gives booleans, which an epilogue cannot store"
            elif is_narrow and (is_shared or latest.dtype in ("int32", "int64")):
                reason = reason or "it takes less memory as bytes than what its reader makes of it"
            elif not waiting:
                length, is_narrow, reason = len(chain), latest.dtype in BYTES, ""
        if reason:
            self._reasons[[anchor, *chain][length].outputs[0]].append(reason)
        return chain[:length]

    def _operand_nodes(self, epilogue: list[Node]) -> list[Node]:
        """Nodes that only the epilogue reads, and that it can evaluate itself: the dequantisation of a residual, or the
        gathers of an upsampling."""
        members = set(epilogue)
        found: list[Node] = []
        pending = [x for node in epilogue for x in node.inputs]
        while pending and len(found) < MOST_NODES:
            x = pending.pop()
            if not x.node or x.node in members or x.node in self._group_of or x in self._in_memory:
                continue
            if not members.issuperset(readers := self._readers[x]):
                continue
            if isinstance(x.op, Quantize):  # its bytes are less to store than the sums of the layer before it
                continue
            shape, is_direct = epilogue[0].outputs[0].shape, all(isinstance(y.op, Elementwise) for y in readers)
            gathers_rows = isinstance(x.op, Take) and x.op.axis < x.inputs[0].rank - 1 and x.dtype != "bool"
            if gathers_rows and (x.shape == shape or not is_direct):
                pending.append(x.inputs[0])
            elif is_direct and not _obstacle_to_vectors(x.node, shape, set()):
                pending += x.inputs
            else:
                continue
            members.add(x.node)
            found.append(x.node)
        return sorted(found, key=lambda node: node.serial)

    def _scatter(self, group: Group) -> list[Node] | Skip:
        """A transpose after the group, perhaps behind a view, that the kernel can do by where it stores vectors."""
        (result,) = group.outputs
        chain: list[Node] = []
        value = result
        while value not in self._in_memory and len(readers := self._readers[value]) == 1:
            if not isinstance(readers[0].op, View | Transpose) or readers[0].inputs[0] is not value:
                break
            chain += readers
            (value,) = readers[0].outputs
            if isinstance(value.op, Transpose):
                layout = scattered_layout(value, result.shape[-1]) if result.rank else None
                if not layout or not layout[1] or layout[1][-1][1] != 1:
                    return Skip("the transpose after it moves the last axis, along which vectors are stored")
                # In a grouped convolution, a vector may start at any column.
                is_aligned = not isinstance(group.anchor.op, Conv) or group.anchor.inputs[1].shape[0] == 1
                is_wide = result.dtype == "float32" and is_aligned and layout[1][-1][0] % self._backend.store_width == 0
                return chain if len(layout[1]) == 1 or is_wide else Skip("the transpose after it would split vectors")
        return []

    def _group_that_inlines(self, node: Node, template: Template) -> Group | Skip:
        if not template.pattern.is_inlinable:
            return Skip("it comes from a template that neither takes an epilogue nor goes into its reader")
        value = node.outputs[0]
        if value in self._in_memory:
            return _IN_MEMORY
        users = self._readers[value]
        groups = {self._group_of.get(user) for user in users}
        if len(groups) != 1:
            return Skip("its readers are in different kernels")
        if not (group := groups.pop()):
            return Skip("its reader has no kernel, as a reshape, a branch or a loop has none")
        if not group.template.pattern.inlines_producers:
            return Skip("its reader's kernel takes its operands from memory")
        if len(group.nodes) >= MOST_NODES:
            return _FULL
        if isinstance(group.anchor.op, Concat) and value.dtype in BYTES and isinstance(node.op, Cast | Quantize):
            return Skip("in a concatenation, LLVM would leave short rows of bytes to scalar code")
        # Element-wise ops share their common operands. Under other ops each reader gets a copy, which could snowball.
        inlined = (member for member in group.nodes if member is not group.anchor)
        if len(users) > 1 and not all(isinstance(x.op, Elementwise) for x in (*users, *inlined)):
            return Skip("it has several readers, and each would compute it again")
        # What is read many times over is worth computing once, unless it is only an address.
        is_repeated = any(
            isinstance(user.op, Elementwise | Expand | Take) and user.outputs[0].size != value.size for user in users
        )
        is_gathered = isinstance(node.op, Take) and all(
            isinstance(user.op, Take) and user.inputs[0] is value for user in users
        )
        if is_repeated and not (is_gathered or isinstance(node.op, Expand)):
            return Skip("its reader broadcasts or gathers it, and so could compute an element many times")
        return group

    def _runs(self, groups: list[Group]) -> Iterator[list[Group]]:
        """The groups, in the longest sequences in which the backend could chain each to the next."""
        taken: set[Group] = set()
        for first in (group for group in groups if group not in taken):
            run = [first]
            while run[-1].outputs and (between := run[-1].outputs[0]) not in self._in_memory:
                readers = self._readers[between]
                following = self._group_of.get(readers[0]) if len(readers) == 1 else None
                if not following or following in taken or not self._chain([run[-1], following], is_chosen=True):
                    break
                run.append(following)
            taken.update(run)
            yield run

    def _chained(self, run: list[Group]) -> Iterator[Group]:
        """Its groups, with those made one that tuning or the backend finds faster so."""
        stages, whole = run[:1], run[0]
        for group in run[1:]:
            recorded = self._backend.options.choices.get(link_key(stages[-1], group))
            if recorded == MEMORY:
                self._reasons[stages[-1].outputs[0]].append("it gets no line buffer, since tuning chose so")
            elif longer := self._chain([*stages, group], is_chosen=recorded == LINE_BUFFER):
                stages, whole = [*stages, group], longer
                continue
            yield whole
            stages, whole = [group], group
        yield whole

    def _chain(self, stages: list[Group], is_chosen: bool) -> Group | None:
        chain = self._backend.chain(stages, is_chosen)
        if isinstance(chain, str):
            self._reasons[stages[-2].outputs[0]].append(f"it gets no line buffer, since {chain}")
        return chain if isinstance(chain, Group) else None


def link_key(producer: Group, reader: Group) -> str:
    """Names the tensor between two layers in tuning records, by what the layers read and give."""

    def described(group: Group) -> str:
        shapes = ("x".join(map(str, x.shape)) for x in (*group.anchor.inputs[:2], *group.outputs) if x.rank > 1)
        return " ".join([group.anchor.op.name, *shapes])

    return f"{short_name(producer.outputs[0].dtype)} {described(producer)} -> {described(reader)}"


def _widens_bytes(group: Group) -> bool:
    """Whether all that a group does is to turn one tensor of bytes into the wider numbers that they stand for."""
    if not all(isinstance(node.op, _WIDENING) and takes_vectors(node) for node in group.nodes):
        return False
    sources = [x for node in group.nodes for x in node.inputs if x.node not in group.nodes and x.size != 1]
    is_wider = group.outputs[0].dtype in ("int32", "float32")
    return is_wider and len(sources) == 1 and sources[0].dtype in BYTES and sources[0].shape == group.outputs[0].shape


def _repeat_widenings(group: Group, widenings: dict[Value, list[Node]]) -> None:
    """Each reader that can reads the bytes itself. The wide tensor is then written only if another one needs it."""
    pattern = group.template.pattern
    start = 0 if pattern.inlines_producers else group.nodes.index(group.anchor) + 1
    for x in dict.fromkeys(x for node in group.nodes[start:] for x in node.inputs if x in widenings):
        readers = [node for node in group.nodes if x in node.inputs]
        in_epilogue = x.shape == group.anchor.outputs[0].shape and all(map(takes_vectors, readers))
        if x.node not in group.nodes and (pattern.inlines_producers or in_epilogue):
            group.nodes[start:start] = widenings[x]


def _is_read_by_driver(value: Value) -> bool:
    elements = () if value.symbolic is None else value.symbolic.flat
    return any(atom.source and atom.source.value is value for atom in dims.symbols(*elements))


def _obstacle_to_vectors(node: Node, shape: Shape, inner: set[Node]) -> str | None:
    """Why an epilogue that already holds `inner`, and works on results of `shape`, cannot take `node`."""
    if not takes_vectors(node):
        is_elementwise = isinstance(node.op, Elementwise)
        return "its reader cannot work on vectors" if is_elementwise else "its reader is not element-wise"
    if node.outputs[0].shape != shape:
        return "its reader broadcasts it to another shape"
    if not all(not x.rank or x.shape[-1] in (1, shape[-1]) for x in node.inputs):
        return "only the run tells whether another operand of its reader is broadcast along the last axis"
    if any(x.dtype == "bool" and x.node not in inner for x in node.inputs):
        return "its reader takes booleans from memory"
    return None
