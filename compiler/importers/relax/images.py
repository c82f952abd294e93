"""Resizing, sampling, pooling over regions, and suppression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opsetc.dtypes import FLOATS
from opsetc.graph import Dim, Value, constant, require, vector
from opsetc.importers.relax.converters import RelaxCall, Sizes, as_onnx, converts, in_layout
from opsetc.importers.relax.layers import spatial_axes
from opsetc.relay_ops.core.arithmetic import Round
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import item, move_axis, narrow
from opsetc.relay_ops.core.resampling import Stretch, take_clamped
from opsetc.relay_ops.opset.detection.rois import ROIAlign

METHODS = {"nearest_neighbor": "nearest", "linear": "linear", "cubic": "cubic"}


def resized(
    x: Value, sizes: Sequence[Dim], method: str, coordinates: Any, rounding: str, roi: Sequence[float] = (), **more: Any
) -> Value:
    """TVM's resizing of the axes after the batch and the channels. `more` has the attributes of ONNX's Resize."""
    axes = list(range(2, x.rank))
    rounding = rounding or ("round" if coordinates == "align_corners" else "floor")
    if method == "nearest" and rounding == "round":  # to the even neighbour, for which ONNX has no mode
        require(coordinates != "tf_crop_and_resize", "rounding to even is not supported in a crop")
        for stretch in (Stretch.to_size(x, axis, size) for axis, size in zip(axes, sizes)):
            x = take_clamped(x, stretch, cast(Round()(stretch.positions(coordinates)), "int64"))
        return x
    more |= {"mode": method, "coordinate_transformation_mode": coordinates, "axes": axes}
    more |= {"nearest_mode": rounding} if method == "nearest" else {}
    data = x if method == "nearest" or x.dtype in FLOATS else cast(x, "float32")  # TVM truncates, and ONNX rounds
    region = constant(list(roi), "float32") if coordinates == "tf_crop_and_resize" else None
    return cast(as_onnx("Resize", data, region, None, vector(list(sizes)), **more), x.dtype)


@converts("image.resize2d", "image.resize3d")
def resize(call: RelaxCall, x: Value, sizes: Sizes) -> Value:
    layout = f"NC{spatial_axes(x)}"
    y = resized(
        in_layout(cast(x, call.result_type()) if call.result_type() in FLOATS else x, call.layout, layout),
        sizes,
        call.choice("method", METHODS),
        call.coordinate_transformation_mode,
        call.rounding_method,
        call.roi if x.rank == 4 else (*call.roi[2::-1], *call.roi[:2:-1]),  # in 3D, the width comes first
        cubic_coeff_a=float(call.cubic_alpha),
        exclude_outside=int(call.cubic_exclude) if call.method == "cubic" else 0,
        extrapolation_value=float(call.extrapolation_value),
    )
    return cast(in_layout(y, layout, call.layout), call.result_type())


@converts("image.grid_sample")
def grid_sample(call: RelaxCall, x: Value, grid: Value) -> Value:
    """The grid has its coordinates on axis 1."""
    require(call.layout == f"NC{spatial_axes(x)}", f"the layout {call.layout} is not supported")
    mode = call.choice("method", {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"})
    attributes = {"mode": mode, "padding_mode": call.padding_mode, "align_corners": int(call.align_corners)}
    return as_onnx("GridSample", x, move_axis(grid, 1, grid.rank - 1), **attributes)


@converts("image.affine_grid")
def affine_grid(call: RelaxCall, theta: Value, sizes: Sizes) -> Value:
    grid = as_onnx("AffineGrid", theta, vector([theta.shape[0], 1, *sizes]), align_corners=int(call.align_corners))
    return move_axis(grid, grid.rank - 1, 1)


@converts("vision.roi_align")
def roi_align(call: RelaxCall, x: Value, rois: Value) -> Value:
    mode, scale = call.choice("mode", {"avg": "avg", "max": "max"}), call.spatial_scale
    corners = narrow(rois, 1, 1, 4)
    # `aligned` lets a region be thinner than a pixel, as our half-pixel mode does, but it shifts nothing.
    shift, aligned_mode = (0.5 / scale, "half_pixel_for_nn") if call.aligned else (0, "asymmetric")
    height, width = call.pooled_size
    op = ROIAlign(height, width, max(call.sample_ratio, 0), scale, mode, aligned_mode)  # type: ignore[arg-type]
    y = op(in_layout(x, call.layout, "NCHW"), corners + shift, cast(item(rois, 1, 0), "int64"))
    return in_layout(y, "NCHW", call.layout)


@converts("vision.roi_pool")
def roi_pool(call: RelaxCall, x: Value, rois: Value) -> Value:
    attributes = {"pooled_shape": list(call.pooled_size), "spatial_scale": float(call.spatial_scale)}
    return in_layout(as_onnx("MaxRoiPool", in_layout(x, call.layout, "NCHW"), rois, **attributes), "NCHW", call.layout)


@converts("vision.all_class_non_max_suppression")
def non_max_suppression(call: RelaxCall, *inputs: Value) -> tuple[Value, Value]:
    call.choice("output_format", {"onnx": None})
    selected = as_onnx("NonMaxSuppression", *inputs)
    return selected, vector([selected.shape[0]])
