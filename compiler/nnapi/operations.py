"""Every operation: its codes, the forms of its operands, and the TFLite op that it becomes."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from enum import IntEnum

from opsetc.graph import Value
from opsetc.nnapi import control_flow, detection, recurrent, translation
from opsetc.nnapi.recurrent import GATES, LSTM_NORMS, LSTM_WEIGHTS
from opsetc.nnapi.translation import Call

_ANY_NUMBER = range(1, 2**31)
_AMOUNTS = "pad_left:i, pad_right:i, pad_top:i, pad_bottom:i"


@dataclass(frozen=True)
class Operation:
    name: str
    forms: tuple[str, ...]
    builtin: str
    translate: Callable[[Call], list[Value]]
    output_counts: Container[int]
    forces_bool: bool = False  # the output is BOOL8 whatever it is declared as, and so are the inputs of a logical op

    @property
    def usage(self) -> str:
        return f"{self.name} takes " + " or ".join(f"({form})" for form in self.forms)


OPERATIONS: dict[int, Operation] = {}
UNSUPPORTED = {10000: "OEM_OPERATION", 20000: "the experimental DENSIFY"}


def _define(
    name: str,
    code: int,
    *forms: str,
    builtin: str = "",
    translate: Callable[[Call], list[Value]] = Call.convert,
    outputs: Container[int] = (1,),
    ex: int | None = None,
    forces_bool: bool = False,
) -> None:
    """`ex` is the code of a deprecated twin, whose name ends in _EX."""
    OPERATIONS[code] = Operation(name, forms, builtin or name.removesuffix("_EX"), translate, outputs)
    if ex:
        OPERATIONS[ex] = replace(OPERATIONS[code], name=f"{name}_EX", forces_bool=forces_bool)


def _extended(form: str, *tails: str) -> list[str]:
    """`form`, and `form` with each further tail."""
    return [", ".join([form, *tails[:count]]) for count in range(len(tails) + 1)]


def _sliding(inputs: str, settings: str, *tails: str) -> list[str]:
    """With a padding scheme or with four amounts, and with the optional operands."""
    return [
        form
        for padding in ("padding:i", _AMOUNTS)
        for form in _extended(f"{inputs}, {padding}, stride_w:i, stride_h:i, {settings}", "nchw:b", *tails)
    ]


_DILATION = "dilation_w_factor:i, dilation_h_factor:i"
_POOL = _sliding("x", "filter_width:i, filter_height:i, activation:i")
_RESIZE = [
    form
    for size in ("width:i, height:i", "width_scale:f, height_scale:f")
    for form in _extended(f"x, {size}", "nchw:b", "align_corners:b", "half_pixel_centers:b")
]
_LSTM = f"x, {'?, '.join(LSTM_WEIGHTS)}?, h, c, activation:i, cell_clip:f, proj_clip:f"
_NORMS = [f"{name}?" for name in LSTM_NORMS]
_RNN = "weights, recurrent, bias, state"
_BOTH_WAYS = ("fw", "bw")
_BIDIRECTIONAL_LSTM = [
    "x",
    *(f"{way}_{name}?" for way in _BOTH_WAYS for name in LSTM_WEIGHTS),
    "fw_h, fw_c, bw_h, bw_c, aux?",
    *(f"{way}_aux_to_{gate}?" for way in _BOTH_WAYS for gate in GATES),
    "activation:i, cell_clip:f, proj_clip:f, merge_outputs:b, time_major:b",
]
_BIDIRECTIONAL_RNN = [
    "x",
    *(f"{way}_{name}" for way in _BOTH_WAYS for name in _RNN.split(", ")),
    "aux?, fw_aux_weights?, bw_aux_weights?, activation:i, time_major:b, merge_outputs:b",
]
_QUANTIZED_LSTM = [
    f"x, {'?, '.join(LSTM_WEIGHTS)}?, h, c",
    *_NORMS,
    "cell_clip:f, proj_clip:f",
    *(f"{gate}_scale:f" for gate in GATES),
    "hidden_zero_point:i, hidden_scale:f",
]
_REGIONS = "x, regions, batch_indices[], height:i, width:i, stride_h:f, stride_w:f"
_TRANSPOSED = "stride_w:i, stride_h:i, activation:i, nchw:b"
_ARITHMETIC = "a, b, activation:i"
_REDUCE = "x, axes[], keep_dims:b"
_PADS = _extended("x, pads[]", "value:any")

_define("ADD", 0, _ARITHMETIC)
_define("AVERAGE_POOL_2D", 1, *_POOL)
_define("CONCATENATION", 2, "x..., axis:i")
_define("CONV_2D", 3, *_sliding("x, weights, bias?", "activation:i", _DILATION))
_define("DEPTHWISE_CONV_2D", 4, *_sliding("x, weights, bias?", "depth_multiplier:i, activation:i", _DILATION))
_define("DEPTH_TO_SPACE", 5, *_extended("x, block_size:i", "nchw:b"))
_define("DEQUANTIZE", 6, "x")
_define("EMBEDDING_LOOKUP", 7, "indices[], table")
_define("FLOOR", 8, "x")
_define("FULLY_CONNECTED", 9, "x, weights, bias?, activation:i")
_define("HASHTABLE_LOOKUP", 10, "lookups[], keys[], values", outputs=(2,))
_define("L2_NORMALIZATION", 11, *_extended("x", "axis:i"))
_define("L2_POOL_2D", 12, *_POOL)
_define("LOCAL_RESPONSE_NORMALIZATION", 13, *_extended("x, radius:i, bias:f, alpha:f, beta:f", "axis:i"))
_define("LOGISTIC", 14, "x")
_define("LSH_PROJECTION", 15, "seeds, x, weights?, type:i", translate=translation.lsh_projection)
_define("LSTM", 16, *_extended(_LSTM, ", ".join(_NORMS)), translate=recurrent.lstm, outputs=(4,))
_define("MAX_POOL_2D", 17, *_POOL)
_define("MUL", 18, _ARITHMETIC)
_define("RELU", 19, "x")
_define("RELU1", 20, "x", builtin="RELU_N1_TO_1")
_define("RELU6", 21, "x")
_define("RESHAPE", 22, "x, shape[]")
_define("RESIZE_BILINEAR", 23, *_RESIZE, translate=translation.resize)
_define("RNN", 24, f"x, {_RNN}, activation:i", translate=recurrent.rnn, outputs=(2,))
_define("SOFTMAX", 25, *_extended("x, beta:f", "axis:i"))
_define("SPACE_TO_DEPTH", 26, *_extended("x, block_size:i", "nchw:b"))
_define(
    "SVDF",
    27,
    "x, feature_weights, time_weights, bias?, state, rank:i, activation:i",
    translate=recurrent.svdf,
    outputs=(2,),
)
_define("TANH", 28, "x")
_define("BATCH_TO_SPACE_ND", 29, *_extended("x, block[]", "nchw:b"))
_define("DIV", 30, _ARITHMETIC, translate=translation.divide)
_define("MEAN", 31, "x, axes[], keep_dims:i", translate=translation.reduction)
_define("PAD", 32, *_PADS, translate=translation.pad)
_define("SPACE_TO_BATCH_ND", 33, *_extended("x, block[], pads[]", "nchw:b"))
_define("SQUEEZE", 34, *_extended("x", "axes[]?"), translate=translation.squeeze)
_define("STRIDED_SLICE", 35, "x, begin[], end[], strides[], begin_mask:i, end_mask:i, shrink_axis_mask:i")
_define("SUB", 36, _ARITHMETIC)
_define("TRANSPOSE", 37, *_extended("x", "perm[]?"), translate=translation.transpose)
_define("ABS", 38, "x", ex=50012)
_define("ARGMAX", 39, "x, axis:i", builtin="ARG_MAX", ex=50015)
_define("ARGMIN", 40, "x, axis:i", builtin="ARG_MIN")
_define(
    "AXIS_ALIGNED_BBOX_TRANSFORM",
    41,
    "regions, deltas, batch_indices[], image_sizes",
    translate=detection.transform_boxes,
)
_define(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    42,
    ", ".join([*_BIDIRECTIONAL_LSTM, *(f"{way}_{name}" for way in _BOTH_WAYS for name in _NORMS)]),
    translate=recurrent.bidirectional_lstm,
    outputs=(1, 2, 5, 6),
)
_define(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    43,
    ", ".join(_BIDIRECTIONAL_RNN),
    translate=recurrent.bidirectional_rnn,
    outputs=(1, 2, 3, 4),
)
_define(
    "BOX_WITH_NMS_LIMIT",
    44,
    "scores, boxes, batch_indices[], floor:f, most:i, kernel:i, overlap:f, sigma:f, soft_floor:f",
    translate=detection.box_with_nms_limit,
    outputs=(4,),
)
_define("CAST", 45, "x", translate=translation.saturating_cast, ex=50000)
_define("CHANNEL_SHUFFLE", 46, "x, groups:i, axis:i", translate=translation.channel_shuffle)
_define(
    "DETECTION_POSTPROCESSING",
    47,
    "scores, deltas, anchors, scale_y:f, scale_x:f, scale_h:f, scale_w:f, is_regular:b, most:i, classes_of_box:i, "
    "most_of_class:i, floor:f, overlap:f, counts_background:b",
    translate=detection.detection_postprocessing,
    outputs=(4,),
)
_define("EQUAL", 48, "a, b", translate=translation.compare, ex=50011, forces_bool=True)
_define("EXP", 49, "x", ex=50008)
_define("EXPAND_DIMS", 50, "x, axis[]")
_define("GATHER", 51, "x, axis:i, indices[]", ex=50001)
_define(
    "GENERATE_PROPOSALS",
    52,
    "scores, deltas, anchors, image_sizes, stride_h:f, stride_w:f, most_before:i, most_after:i, overlap:f, "
    "min_size:f, channels_first:b",
    translate=detection.generate_proposals,
    outputs=(3,),
)
_define("GREATER", 53, "a, b", translate=translation.compare)
_define("GREATER_EQUAL", 54, "a, b", translate=translation.compare, ex=50024, forces_bool=True)
_define(
    "GROUPED_CONV_2D",
    55,
    *_sliding("x, weights, bias?", "groups:i, activation:i")[1::2],
    builtin="CONV_2D",
    translate=translation.grouped_conv,
)
_define(
    "HEATMAP_MAX_KEYPOINT",
    56,
    "heatmaps, boxes, channels_first:b",
    translate=detection.heatmap_max_keypoint,
    outputs=(2,),
)
_define("INSTANCE_NORMALIZATION", 57, "x, gamma:f, beta:f, epsilon:f, nchw:b", translate=translation.instance_norm)
_define("LESS", 58, "a, b", translate=translation.compare, ex=50025, forces_bool=True)
_define("LESS_EQUAL", 59, "a, b", translate=translation.compare)
_define("LOG", 60, "x")
_define("LOGICAL_AND", 61, "a, b", translate=translation.on_booleans, ex=50019, forces_bool=True)
_define("LOGICAL_NOT", 62, "x", translate=translation.on_booleans, ex=50018, forces_bool=True)
_define("LOGICAL_OR", 63, "a, b", translate=translation.on_booleans, ex=50020, forces_bool=True)
_define("LOG_SOFTMAX", 64, "x, beta:f, axis:i")
_define("MAXIMUM", 65, "a, b", translate=translation.with_common_scale)
_define("MINIMUM", 66, "a, b", translate=translation.with_common_scale)
_define("NEG", 67, "x", ex=50007)
_define("NOT_EQUAL", 68, "a, b", translate=translation.compare, ex=50017, forces_bool=True)
_define("PAD_V2", 69, *_PADS, builtin="PADV2", translate=translation.pad)
_define("POW", 70, "base, exponent")
_define("PRELU", 71, "x, alpha", ex=50022)
_define("QUANTIZE", 72, "x")
_define(
    "QUANTIZED_16BIT_LSTM",
    73,
    ", ".join(["x", *LSTM_WEIGHTS[:8], *LSTM_WEIGHTS[11:15], "c, h"]),
    translate=recurrent.lstm_16bit,
    outputs=(2,),
)
_define("RANDOM_MULTINOMIAL", 74, "logits, samples[], seeds[]", translate=translation.multinomial)
_define("REDUCE_ALL", 75, _REDUCE, translate=translation.reduction)
_define("REDUCE_ANY", 76, _REDUCE, translate=translation.reduction)
_define("REDUCE_MAX", 77, _REDUCE, translate=translation.reduction, ex=50003)
_define("REDUCE_MIN", 78, _REDUCE, translate=translation.reduction, ex=50021)
_define("REDUCE_PROD", 79, _REDUCE, translate=translation.reduction)
_define("REDUCE_SUM", 80, _REDUCE, translate=translation.reduction, builtin="SUM", ex=50009)
_define("ROI_ALIGN", 81, f"{_REGIONS}, samples_h:i, samples_w:i, nchw:b", translate=detection.roi_align)
_define("ROI_POOLING", 82, f"{_REGIONS}, nchw:b", translate=detection.roi_pooling)
_define("RSQRT", 83, "x", ex=50005)
_define("SELECT", 84, "condition, a, b", builtin="SELECT_V2", translate=translation.with_common_scale)
_define("SIN", 85, "x")
_define("SLICE", 86, "x, begin[], size[]")
_define("SPLIT", 87, "x, axis[], num_splits:i", outputs=_ANY_NUMBER, ex=50004)
_define("SQRT", 88, "x", ex=50016)
_define("TILE", 89, "x, multiples[]")
_define("TOPK_V2", 90, "x, k[]", translate=translation.top_k, outputs=(2,), ex=50002)
_define(
    "TRANSPOSE_CONV_2D",
    91,
    *(f"x, weights, bias?, {padding}, {_TRANSPOSED}" for padding in ("shape[], padding:i", _AMOUNTS)),
    builtin="TRANSPOSE_CONV",
    translate=translation.transpose_conv,
)
_define(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    92,
    *_extended(f"{_LSTM}, time_major:b", *_NORMS),
    translate=recurrent.sequence_lstm,
    outputs=(1, 2, 3),
)
_define(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    93,
    f"x, {_RNN}, activation:i, time_major:i",
    translate=recurrent.sequence_rnn,
    outputs=(1, 2),
)
_define("RESIZE_NEAREST_NEIGHBOR", 94, *_RESIZE, translate=translation.resize)
_define(
    "QUANTIZED_LSTM", 95, ", ".join(_QUANTIZED_LSTM), builtin="LSTM", translate=recurrent.quantized_lstm, outputs=(3,)
)
_define(
    "IF", 96, *_extended("condition, then:model, else:model", "x...?"), translate=control_flow.if_, outputs=_ANY_NUMBER
)
_define("WHILE", 97, "condition:model, body:model, x...?", translate=control_flow.while_, outputs=_ANY_NUMBER)
_define("ELU", 98, "x, alpha:f", translate=translation.elu)
_define("HARD_SWISH", 99, "x")
_define("FILL", 100, "shape[], value:any")
_define("RANK", 101, "x")
_define("BATCH_MATMUL", 102, *_extended("a, b", "adj_x:b?, adj_y:b?"))
_define("PACK", 103, "axis:i, x...", translate=translation.pack)
_define("MIRROR_PAD", 104, "x, pads[], mode:i", translate=translation.mirror_pad)
_define("REVERSE", 105, "x, axes[]", builtin="REVERSE_V2")
_define("SQUARED_DIFFERENCE_EX", 50006, "a, b")
_define("TRANSPOSE_CONV_EX", 50010, "shape[], weights, x, padding:i, stride_w:i, stride_h:i")
_define("PACK_EX", 50013, "x..., values_count:i, axis:i")
_define("UNPACK_EX", 50014, "x, num:i, axis:i", outputs=_ANY_NUMBER)
_define("ONE_HOT_EX", 50023, *_extended("indices[], depth[], on:any, off:any", "axis:i"), translate=translation.one_hot)
_define("SHAPE_EX", 50026, "x")
_define("ROUND_EX", 50027, "x")
_define("REVERSE_EX", 50028, "x, axes[]", builtin="REVERSE_V2")
_define("FILL_EX", 50029, "shape[], value:any")
_define("SELECT_V2_EX", 50030, "condition, a, b", translate=translation.with_common_scale)
_define("ZEROS_LIKE_EX", 50031, "x")
_define("COS_EX", 50032, "x")
_define("RANGE_EX", 50033, "start:any, limit:any, delta:any")
_define(
    "FUSED_BATCH_NORM_V3_EX",
    50034,
    "x, scale, offset, mean?, variance?, is_training:b, format, epsilon:f",
    translate=translation.batch_norm,
)
_define("BATCH_MATMUL_EX", 50035, "a, b, adj_x:b, adj_y:b")
_define("MATRIX_BAND_PART_EX", 50036, "x, lower[], upper[]", translate=translation.matrix_band_part)
_define("EINSUM_EX", 50037, "x..., equation", translate=translation.einsum)
_define("BROADCAST_TO_EX", 50038, "x, shape[]")
_define("ADDV2_EX", 50039, _ARITHMETIC, builtin="ADD")
_define("STATELESS_RANDOM_UNIFORM_EX", 50040, "shape[], key[]", translate=translation.stateless_random_uniform)
_define("SPLIT_V_EX", 50041, *_extended("x, sizes[], axis[]", "num_splits:i"), outputs=_ANY_NUMBER)

OperationCode = IntEnum("OperationCode", {operation.name: code for code, operation in OPERATIONS.items()})  # type: ignore[misc]
