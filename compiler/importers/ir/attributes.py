"""Layer types and attributes as IR spells them, to and from the ops' declarations."""

from __future__ import annotations

import dataclasses
import re
import types
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin

from opsetc.dtypes import ElementType, short_name
from opsetc.errors import ModelError
from opsetc.graph import Dim, dims
from opsetc.relay_ops.declaration import INTERNAL, Op, attribute_types, find_op, registry

NEWEST_OPSET = 17
DYNAMIC_RANK = "..."
DYNAMIC_TYPES = ("dynamic", "undefined")
LAYER_TYPES = {"Relu": "ReLU", "PRelu": "PReLU", "Softmax": "SoftMax"}
ATTRIBUTE_NAMES = {
    "auto_broadcast_axis": "auto_broadcast.auto_broadcast_axis",
    "exclude_pad": "exclude-pad",
    "mode_axis": "mode.mode.axis",
}
_FIELD_NAMES = {spelling: name for name, spelling in ATTRIBUTE_NAMES.items()}

# Old converters wrote these ops under an opset that did not hold them yet, or under none.
_EARLY_OPSET1 = ("MVN", "ROIPooling", "ReorgYolo")
_EARLY_VERSIONS = ("experimental", "extension")

# What converters copied from the source framework, or write twice. OpenVINO reads none of it.
_HINTS = "PrimitivesPriority originalLayersNames alt_width"
_PRIOR_BOX = "flip img_h img_w img_size step_h step_w"
_RECURRENT = "activation_alpha activation_beta"
_LEFTOVERS = {
    "AvgPool": "pool_method",
    "BinaryConvolution": "output_padding",
    "Convolution": "output_padding",
    "DeformableConvolution": "output_padding",
    "DeformablePSROIPooling": "no_trans pooled_height pooled_width",
    "DetectionOutput": """clip eta height height_scale interp_mode interpolate_orientation label_map_file name_size_file
        num_classes num_orient_classes num_test_image output_directory output_format output_name_prefix pad_mode
        pad_value prob resize_mode save_file visualize visualize_threshold width width_scale""",
    "GroupConvolution": "output_padding",
    "MaxPool": "exclude-pad pool_method",
    "Pad": "pad_value",
    "PSROIPooling": "no_trans part_size trans_std",
    "PriorBox": _PRIOR_BOX,
    "PriorBoxClustered": _PRIOR_BOX,
    "Proposal": "for_deformable",
    "ROIPooling": "output_roi output_size pooled_h pooled_w",
    **{f"{kind}{form}": _RECURRENT for kind in ("GRU", "LSTM", "RNN") for form in ("Cell", "Sequence")},
}


def op_class(kind: str, version: str) -> type[Op] | None:
    """The op of a layer. Outside the opsets, that is an internal op of the same name, which a user may declare."""
    name = next((name for name, _ in registry() if name.lower() == kind.lower()), kind)
    if match := re.fullmatch(r"opset([1-9]\d?)", version):
        opset = 2 if name in _EARLY_OPSET1 and match[1] == "1" else int(match[1])
        return find_op(name, opset) if opset <= NEWEST_OPSET else None
    declared = registry().get((kind, INTERNAL))
    if declared and not declared.__module__.startswith("opsetc."):
        return declared
    is_early = name.startswith("ExperimentalDetectron") or name in ("GRUCell", "RNNCell", "Proposal")
    return find_op(name, 6) if is_early and version in _EARLY_VERSIONS else None


def read_attributes(cls: type[Op], data: Mapping[str, str]) -> Op:
    annotations = attribute_types(cls)
    ignored = f"{_HINTS} {_LEFTOVERS.get(cls.name, '')}".split()
    values = {}
    for spelling, text in data.items():
        if (name := _FIELD_NAMES.get(spelling, spelling)) in annotations:
            try:
                values[name] = _shape(text) if name == "variable_shape" else _parsed(text, annotations[name])
            except ValueError:
                raise ModelError(f"attribute {spelling!r} cannot be {text!r}") from None
        elif spelling not in ignored:
            raise ModelError(f"unknown attribute {spelling!r}; {cls.name} takes {', '.join(annotations) or 'none'}")
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ModelError(f"the attribute {ATTRIBUTE_NAMES.get(field.name, field.name)!r} is missing")
    return cls(**values)


def written_attributes(op: Op) -> dict[str, str]:
    return {
        ATTRIBUTE_NAMES.get(name, name): _spelled(value, annotation)
        for name, annotation in attribute_types(type(op)).items()
        if (value := getattr(op, name)) is not None
    }


def read_shape(text: str) -> list[Dim] | None:
    """Sizes such as `1,?,-1,2..8,..8`, with a new symbol for each that is dynamic. None if even the rank is."""
    text = text.strip().strip("[]")
    try:
        return None if text == DYNAMIC_RANK else [_dim(size) for size in _items(text)]
    except ValueError:
        raise ModelError(f"{text!r} is not a shape") from None


def written_dim(dim: Dim) -> str:
    low, high = dims.bounds(dim)
    if low == high:
        return str(low)
    return f"{max(low, 0)}..{high}" if high < dims.MAX_SIZE else f"{low}.." if low > 0 else "?"


def _dim(text: str) -> Dim:
    if text in ("?", "-1"):
        return dims.symbol()
    first, is_range, last = text.partition("..")
    if not is_range:
        return int(text)
    low, high = int(first or 0), dims.MAX_SIZE if last in ("", "-1", "?") else min(int(last), dims.MAX_SIZE)
    if not 0 <= low <= high:
        raise ValueError(text)
    return low if low == high else dims.symbol("", low, high)


def _shape(text: str) -> tuple[int, ...] | None:
    shape = read_shape(text)
    return None if shape is None else tuple(size if isinstance(size, int) else -1 for size in shape)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")] if text.strip() else []


def _unwrapped(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) in (Union, types.UnionType) else annotation


def _parsed(text: str, annotation: Any) -> Any:
    kind = _unwrapped(annotation)
    if get_origin(kind) is tuple:
        return tuple(_parsed(item, get_args(kind)[0]) for item in _items(text))
    if kind != annotation and (text in DYNAMIC_TYPES if kind == ElementType else not text):
        return None
    if kind is bool:
        return bool(["false", "true", "0", "1"].index(text.strip().lower()) % 2)
    if kind is int:
        return int(re.sub(r"\.0*$", "", text))
    if kind is float:
        return float(text)
    return text.strip() if get_origin(kind) is Literal else text


def _spelled(value: Any, annotation: Any) -> str:
    kind = _unwrapped(annotation)
    if kind == ElementType:
        return short_name(value)
    if get_origin(kind) is tuple:
        return ",".join(_spelled(item, get_args(kind)[0]) for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)
