"""Reading a TFLite or Circle file, in one go, into plain objects whose indices are known to be in range."""

from __future__ import annotations

import importlib
import inspect
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opsetc import limits
from opsetc.dtypes import BYTES, SMALL_INTEGERS, TABLE, Array, numpy_type
from opsetc.errors import ModelError, located
from opsetc.graph import require
from opsetc.graph.tracing import budget
from opsetc.importers.tflite.newer_schema import NEWER_NAMES, ExternalBuffers, block_shape, unknown_field
from opsetc.importers.tflite.signatures import Port, Signature
from opsetc.importers.tflite.tensors import Declaration, Quantization

BINDINGS = {b"TFL3": "tflite", b"CIR0": "circle_schema.v0_10.circle"}  # by the identifier in bytes 4 to 8
DAMAGED = "the file is damaged or cut short"
UNKNOWN_FIELD = "unknown field"
ABSENT = -1  # the index of an optional input that is left out
BUILTIN_CODE_SLOT = 10  # of the fourth field of an OperatorCode
BLOCKWISE = {b"TFL3": 2, b"CIR0": 3}  # its code among the QuantizationDetails

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """An operator, with its tensors as indices."""

    # The builtin op's name, or "CUSTOM" and the custom op's. "with" and an option that is not read may follow.
    kind: str
    options: dict[str, Any]
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]


@dataclass(frozen=True)
class Subgraph:
    tensors: list[Declaration]
    inputs: list[int]
    outputs: list[int]
    steps: list[Step]

    def name_of(self, step: Step) -> str:
        """Operators have no names, so one goes by that of its first output."""
        return self.tensors[step.outputs[0]].name if step.outputs else ""


@dataclass(frozen=True)
class File:
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    data_files: list[Path]


def parse(path: Path) -> File:
    data = path.read_bytes()
    require(data[4:8] in BINDINGS, "this is not a TFLite or Circle file: it lacks their identifier")
    try:
        return _Reader(data, path).file()
    except (struct.error, IndexError, ValueError, TypeError, OverflowError) as error:
        # The bindings check nothing, so this is how an offset that points nowhere shows.
        raise ModelError(f"{DAMAGED} ({error})") from error


def _numbers(table: Any, field: str) -> Array:
    return np.zeros(0, "int32") if getattr(table, f"{field}IsNone")() else getattr(table, f"{field}AsNumpy")()


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _entry(items: Sequence[T], index: int, what: str) -> T:
    require(0 <= index < len(items), f"{DAMAGED} (there is no {what} {index})")
    return items[index]


class _Reader:
    def __init__(self, data: bytes, path: Path) -> None:
        self.data, self.package, self.is_circle = data, BINDINGS[data[4:8]], data[4:8] == b"CIR0"
        self.listed_bytes = 0
        self.model = self.binding("Model").GetRootAs(data)
        self.type_names = self.enum("TensorType")
        self.option_names = {union: self.enum(union) for union in ("BuiltinOptions", "BuiltinOptions2")}
        self.kinds = list(map(self.kind, self.tables(self.model, "OperatorCodes")))
        self.buffers = list(map(self.buffer, self.tables(self.model, "Buffers")))
        self.external = ExternalBuffers(self.model._tab, path)

    def binding(self, name: str, package: str = "") -> Any:
        return getattr(importlib.import_module(f"{package or self.package}.{name}"), name)

    def enum(self, name: str) -> dict[int, str]:
        known = {code: member for member, code in vars(self.binding(name)).items() if isinstance(code, int)}
        return known if self.is_circle else NEWER_NAMES.get(name, {}) | known

    def tables(self, table: Any, field: str) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self.count_entries(4 * count)
        return [getattr(table, field)(i) for i in range(count)]

    def integers(self, table: Any, field: str) -> list[int]:
        numbers = _numbers(table, field)
        self.count_entries(numbers.size)
        return list(numbers.tolist())

    def count_entries(self, size: int) -> None:
        """Many tables can point at one list, so that a small file would seem to hold billions of entries."""
        self.listed_bytes += size
        require(self.listed_bytes <= len(self.data), f"{DAMAGED} (its lists are longer than the file)")

    def kind(self, table: Any) -> str:
        # Old files fill only the one-byte field, and some tools only the wide one. For a small code, the `tflite`
        # binding's BuiltinCode would give the one-byte field. Circle's own ops have negative codes.
        offset = table._tab.Offset(BUILTIN_CODE_SLOT)
        wide = struct.unpack_from("<i", self.data, table._tab.Pos + offset)[0] if offset else 0
        code = wide or table.DeprecatedBuiltinCode()
        name = self.enum("BuiltinOperator").get(code, f"builtin op {code}")
        return f"CUSTOM {(table.CustomCode() or b'').decode()}" if name == "CUSTOM" else name

    def buffer(self, table: Any) -> Array:
        if table.Offset() > 1:  # large models keep their weights after the flatbuffer
            return np.frombuffer(self.data, "uint8", table.Size(), table.Offset())
        return _numbers(table, "Data")

    def file(self) -> File:
        subgraphs = list(map(self.subgraph, self.tables(self.model, "Subgraphs")))
        _entry(subgraphs, 0, "subgraph")
        signatures = dict(self.signature(table, subgraphs) for table in self.tables(self.model, "SignatureDefs"))
        return File(subgraphs, signatures, list(self.external.files))

    def signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> tuple[str, Signature]:
        tensors = _entry(subgraphs, table.SubgraphIndex(), "subgraph").tensors

        def port(entry: Any) -> Port:
            own = _entry(tensors, entry.TensorIndex(), "tensor").name
            return _text(entry.Name()) or own, entry.TensorIndex()

        inputs, outputs = (list(map(port, self.tables(table, field))) for field in ("Inputs", "Outputs"))
        return _text(table.SignatureKey()), Signature(table.SubgraphIndex(), inputs, outputs)

    def subgraph(self, table: Any) -> Subgraph:
        tables = self.tables(table, "Tensors")
        plain = [self.tensor(tensor, i) for i, tensor in enumerate(tables)]
        tensors = [self.with_blocks(tensor, own.Quantization(), plain) for tensor, own in zip(plain, tables)]

        def indices(owner: Any, field: str, optional: bool = False) -> list[int]:
            listed = self.integers(owner, field)
            for index in listed:
                if not (optional and index == ABSENT):
                    _entry(tensors, index, "tensor")
            return listed

        limits.check(table.OperatorsLength(), limits.MAX_NODES, "a subgraph has {} nodes")
        steps = []
        for step in self.tables(table, "Operators"):
            kind = _entry(self.kinds, step.OpcodeIndex(), "operator code")
            options = self.custom_options(step) if kind.startswith("CUSTOM") else self.options(step)
            if field := options.pop(UNKNOWN_FIELD, None):
                kind = f"{kind} with {field}"
            inputs = indices(step, "Inputs", optional=True)
            steps.append(Step(kind, options, inputs, indices(step, "Outputs"), indices(step, "Intermediates")))
        return Subgraph(tensors, indices(table, "Inputs"), indices(table, "Outputs"), steps)

    def custom_options(self, step: Any) -> dict[str, Any]:
        raw = _numbers(step, "CustomOptions")
        if step.LargeCustomOptionsOffset() > 1:
            raw = np.frombuffer(self.data, "uint8", step.LargeCustomOptionsSize(), step.LargeCustomOptionsOffset())
        self.count_entries(raw.size)
        return {"custom_options": raw.tobytes(), "version": self.model.OperatorCodes(step.OpcodeIndex()).Version()}

    def options(self, step: Any) -> dict[str, Any]:
        slot = "BuiltinOptions2" if step.BuiltinOptions2Type() else "BuiltinOptions"
        union, name = getattr(step, slot)(), self.option_names[slot].get(getattr(step, f"{slot}Type")(), "NONE")
        if union is None or name == "NONE":
            return {}
        table = self.binding(name)()
        table.Init(union.Bytes, union.Pos)
        options: dict[str, Any] = {UNKNOWN_FIELD: unknown_field(table)}
        for field, member in vars(type(table)).items():
            if inspect.isfunction(member) and not field.endswith(("Init", "AsNumpy", "Length", "IsNone")):
                key = re.sub("(?<=.)(?=[A-Z])", "_", field).lower()
                options[key] = self.integers(table, field) if hasattr(table, f"{field}AsNumpy") else member(table)
        return options

    def tensor(self, table: Any, index: int) -> Declaration:
        name = _text(table.Name()) or f"tensor{index}"
        dtype = self.type_names.get(table.Type(), f"type {table.Type()}").lower()
        shape, signature = (tuple(self.integers(table, field)) for field in ("Shape", "ShapeSignature"))
        raw = _entry(self.buffers, table.Buffer(), "buffer") if table.Buffer() else np.zeros(0, "uint8")
        data = None
        with located(f"tensor {name!r}"):
            limits.check_rank(len(shape))
            if not self.is_circle and (external := self.external.of_tensor(table._tab)) is not None:
                raw = external
            require(all(size >= -1 for size in shape + signature), f"{DAMAGED} (a size is negative)")
            require(not (raw.size and getattr(table, "CompressionType", int)()), "compressed data is not supported")
            if dtype in TABLE and (raw.size or 0 in shape):
                data = _elements(raw, dtype)
                if sparsity := table.Sparsity():
                    data = self.dense(data, shape, sparsity)
                size = math.prod(shape)
                fits = data.size == size or (dtype in SMALL_INTEGERS and 0 < data.size - size < 8 // TABLE[dtype][2])
                require(fits and min(shape, default=0) >= 0, f"{DAMAGED} ({data.size} elements for the shape {shape})")
                data, dtype = data[:size].reshape(shape), data.dtype.name
            quantization = self.quantization(table.Quantization())
        shape = signature if data is None and len(signature) == len(shape) else shape
        return Declaration(name, dtype, shape, quantization, data, table.IsVariable())

    def quantization(self, table: Any) -> Quantization | None:
        if table is None or table.DetailsType():
            return None
        return Quantization.of(_numbers(table, "Scale"), _numbers(table, "ZeroPoint"), table.QuantizedDimension())

    def with_blocks(self, tensor: Declaration, table: Any, tensors: Sequence[Declaration]) -> Declaration:
        """The scales and zero points of blocks are other tensors."""
        if table is None or not table.DetailsType():
            return tensor
        with located(f"tensor {tensor.name!r}"):
            is_blockwise = table.DetailsType() == BLOCKWISE[self.data[4:8]] and table.Details()
            kind = self.enum("QuantizationDetails").get(table.DetailsType(), f"kind {table.DetailsType()}")
            require(is_blockwise, f"its quantisation, {kind}, is not supported")
            # The `tflite` package predates this table, which Circle has unchanged.
            details = self.binding("BlockwiseQuantization", BINDINGS[b"CIR0"])()
            details.Init(table.Details().Bytes, table.Details().Pos)
            require(tensor.data is not None and tensor.dtype in BYTES, "only constants of up to 8 bits can have blocks")
            scales = _entry(tensors, details.Scales(), "tensor").data
            block = block_shape(details._tab) or [*[1] * (len(tensor.shape) - 1), details.BlockSize()]
            fits = len(block) == len(tensor.shape) and all(
                n > 0 and size % n == 0 for size, n in zip(tensor.shape, block)
            )
            require(fits, f"its shape {tensor.shape} is not made of blocks of {tuple(block[: limits.MAX_RANK])}")
            counts = tuple(size // n for size, n in zip(tensor.shape, block))
            points = np.zeros(counts, "int8")
            if details.ZeroPoints() != ABSENT:
                points = np.asarray(_entry(tensors, details.ZeroPoints(), "tensor").data)
            if scales is None or points.dtype.kind not in "iu" or not scales.size == points.size == math.prod(counts):
                raise ModelError(f"its {math.prod(counts)} blocks each need a constant scale and a whole zero point")
            scales, points = scales.astype("float32").reshape(counts), points.reshape(counts)
            for axis, size in enumerate(block[:-1]):
                scales, points = scales.repeat(size, axis), points.repeat(size, axis)
            return replace(tensor, quantization=Quantization(scales, points, block=block[-1]))

    def dense(self, values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
        """The flat array of a tensor that is stored as a tree, with a level for each of its axes and its blocks'."""
        require(min(shape, default=0) >= 0, f"{DAMAGED} (a sparse tensor has the shape {shape})")
        budget().check_unpacking(math.prod(shape) * values.itemsize, values.nbytes)
        order, blocked = (self.integers(sparsity, field) for field in ("TraversalOrder", "BlockMap"))
        levels = dict(zip(order, self.tables(sparsity, "DimMetadata"), strict=True))
        require(sorted(levels) == list(range(len(shape) + len(blocked))), f"{DAMAGED} (a sparse tensor lacks an axis)")
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        for block_axis, axis in enumerate(blocked, len(shape)):
            strides.append(strides[axis])
            strides[axis] *= levels[block_axis].DenseSize()
        positions = np.zeros(1, "int64")
        for axis, level in levels.items():
            if level.Format() == self.binding("DimensionType").DENSE:
                most = min(math.prod(shape), len(self.data) * 2)  # each position has a segment or a value
                require(max(positions.size, 1) * level.DenseSize() <= most, f"{DAMAGED} (a sparse axis is too long)")
                positions = np.add.outer(positions, np.arange(level.DenseSize()) * strides[axis]).ravel()
            else:
                segments = self.index_vector(level.ArraySegmentsType(), level.ArraySegments())
                indices = self.index_vector(level.ArrayIndicesType(), level.ArrayIndices())
                fits = 0 <= segments.min(initial=0) <= segments.max(initial=0) == indices.size
                require(fits, f"{DAMAGED} (a sparse axis lacks indices)")
                positions = np.repeat(positions, np.diff(segments)) + indices * strides[axis]
        result = np.zeros(math.prod(shape), values.dtype)
        result[positions] = values
        return result

    def index_vector(self, code: int, union: Any) -> Array:
        name = self.enum("SparseIndexVector").get(code, "NONE")
        require(union is not None and name != "NONE", f"{DAMAGED} (a sparse axis has no indices)")
        table = self.binding(name)()
        table.Init(union.Bytes, union.Pos)
        return _numbers(table, "Values").astype("int64")


def _elements(raw: Array, dtype: str) -> Array:
    """The flat array in a buffer. Integers of 2 or 4 bits, packed from the low end, become 8-bit ones."""
    if dtype in SMALL_INTEGERS:
        bits = TABLE[dtype][2]
        at_top = np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], -1)
        return np.ravel(at_top.view(dtype.replace(str(bits), "8")) >> (8 - bits))
    return raw.astype(bool) if dtype == "bool" else np.require(raw.view(numpy_type(dtype)), requirements="A")
