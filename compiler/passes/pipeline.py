"""The passes in their order, with what each needs of those before it and what it leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opsetc.graph import Graph
from opsetc.passes import (
    algebra,
    appending,
    attention,
    demand,
    fake_quantization,
    final_reshapes,
    half_products,
    kernel_forms,
    layout,
    packed_constants,
    patterns,
    quantization,
    tables,
)
from opsetc.passes.properties import CORE_OPS, F32_BETWEEN_NODES, MERGED_MOVES, Property
from opsetc.passes.rewriting import Context
from opsetc.relay_ops.mixed_precision import keep_f32_between_nodes


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Graph, Context], Graph]
    needs: tuple[Property, ...] = ()
    leaves: tuple[Property, ...] = ()


def in_checked_order(*stages: Stage) -> Sequence[Stage]:
    """`stages`, if whatever each needs has been left by an earlier one."""
    left: set[Property] = set()
    for stage in stages:
        if need := next((x for x in stage.needs if x not in left), None):
            later = [repr(x.name) for x in stages if need in x.leaves]
            remedy = f"put it after {later[0]}" if later else "no pass leaves that"
            raise ValueError(f"the pass {stage.name!r} needs that {need.description}; {remedy}")
        left.update(stage.leaves)
    return stages


def _final_reshapes(graph: Graph, context: Context) -> Graph:
    return final_reshapes.let_zeros_copy(graph)


def _appending(graph: Graph, context: Context) -> Graph:
    return appending.append_in_place(graph)


def _mixed_precision(graph: Graph, context: Context) -> Graph:
    return keep_f32_between_nodes(graph)


def _fake_quantization(graph: Graph, context: Context) -> Graph:
    return fake_quantization.make_integers_real(graph)


ZEROS_COPY = Property.unchanged_by("the last Reshapes let a size of 0 copy an axis", _final_reshapes)
APPENDS_IN_PLACE = Property.unchanged_by("variables that only grow are appended to in place", _appending)
REAL_INTEGERS = Property.unchanged_by("no FakeQuantize that could give integers feeds a layer", _fake_quantization)
INTEGER_LAYERS = Property.settled_by("layers between 8-bit tensors run on integers", quantization.quantization)
TABLES = Property.settled_by("functions from bytes to bytes are tables", tables.tables)
ROUNDED_IN_FLOATS = Property.settled_by("round trips through bytes are done in floats", quantization.rounding)
ATTENTION = Property.settled_by("attention is a whole op", attention.attention)
PATTERNS = Property.settled_by("normalisations and activations are whole ops", patterns.patterns)
FOLDED_LAYERS = Property.settled_by("scales, biases and pads are in their layers", algebra.algebra)
NO_UNUSED_POSITIONS = Property.unchanged_by("layers compute only what is read", demand.drop_unused_positions)
KERNEL_FORMS = Property.settled_by("nodes have the forms that the backend runs fastest", kernel_forms.kernel_forms)
PACKED_CONSTANTS = Property("large constants are read in their smallest forms", packed_constants.are_packed)

PIPELINE = in_checked_order(
    # These four look for ops of the opset, which the later passes expand. Mixed precision expands those on 16 bits.
    Stage("final reshapes", _final_reshapes, leaves=(ZEROS_COPY,)),
    Stage("appending", _appending, leaves=(APPENDS_IN_PLACE,)),
    Stage("mixed precision", _mixed_precision, needs=(ZEROS_COPY, APPENDS_IN_PLACE), leaves=(F32_BETWEEN_NODES,)),
    Stage("fake quantization", _fake_quantization, needs=(F32_BETWEEN_NODES,), leaves=(REAL_INTEGERS,)),
    Stage("layout", layout.layout, needs=(REAL_INTEGERS,), leaves=(CORE_OPS, MERGED_MOVES)),
    # A pair of transposes would hide a dequantisation from its layer.
    Stage("quantization", quantization.quantization, needs=(MERGED_MOVES,), leaves=(INTEGER_LAYERS,)),
    Stage("tables", tables.tables, needs=(INTEGER_LAYERS,), leaves=(TABLES,)),
    # It takes away tensors of bytes, from which a table could have started.
    Stage("rounding", quantization.rounding, needs=(TABLES,), leaves=(ROUNDED_IN_FLOATS,)),
    Stage("attention", attention.attention, needs=(CORE_OPS,), leaves=(ATTENTION,)),
    Stage("patterns", patterns.patterns, needs=(CORE_OPS,), leaves=(PATTERNS,)),
    # A scale that has gone into a layer is lost to a pattern, and takes the weights off their grid of integers.
    Stage("algebra", algebra.algebra, needs=(ATTENTION, PATTERNS, ROUNDED_IN_FLOATS), leaves=(FOLDED_LAYERS,)),
    # A crop would come between a layer and what folds into it.
    Stage("demand", demand.drop_unused_positions, needs=(FOLDED_LAYERS,), leaves=(NO_UNUSED_POSITIONS,)),
    # It takes out again the pads of thin inputs, and its forms suit the final sizes.
    Stage(
        "kernel forms",
        kernel_forms.kernel_forms,
        needs=(NO_UNUSED_POSITIONS,),
        leaves=(KERNEL_FORMS, CORE_OPS, MERGED_MOVES),
    ),
    # Other rules would no longer know its operands for constants.
    Stage(
        "packed constants",
        packed_constants.pack_constants,
        needs=(KERNEL_FORMS,),
        leaves=(PACKED_CONSTANTS, CORE_OPS, MERGED_MOVES),
    ),
    # No other rule knows its ops.
    Stage("half products", half_products.round_operands, needs=(PACKED_CONSTANTS,), leaves=(CORE_OPS, MERGED_MOVES)),
)
