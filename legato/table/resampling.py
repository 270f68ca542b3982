"""Resizing, and reading images at computed points."""

import numpy as np

from legato.table.row import Row, floats, given, ints

IMAGE = floats("n", 2, "h", "w")
GRID = floats("n", "m", "k", 2, low=-1.7, high=1.7)
BOXES = [[0.3, 1.2, 5.1, 4.4], [-3.0, -2.5, 2.2, 12.3], [2.1, 2.2, 2.4, 2.9]]


def f32(*values):
    return np.array(values, np.float32)


def resize(tag, x, *, roi=None, scales=None, sizes=None, transformation="half_pixel", **attributes):
    attributes["coordinate_transformation_mode"] = transformation
    return Row("Resize", x, roi, scales, sizes, tag=tag, **attributes)


ROWS = [
    resize("repeat", IMAGE, scales=f32(1, 1, 2, 3)),
    resize("nearest", IMAGE, scales=f32(1, 1, 0.6, 1.5), transformation="asymmetric",
           nearest_mode="ceil"),
    resize("integers", ints("n", "h", dtype=np.int32, high=99), sizes=[3, 5],
           transformation="align_corners", nearest_mode="round_prefer_ceil"),
    resize("linear", IMAGE, sizes=[11, 1], axes=[-1, 2], mode="linear",
           transformation="pytorch_half_pixel"),
    resize("fed-scales", IMAGE, scales=given([1, 1, 1.7, 0.55]), mode="linear",
           transformation="half_pixel_symmetric", float64=False),
    resize("fed-sizes", IMAGE, sizes=given([5, 12], np.int64), axes=[2, 3], mode="linear",
           transformation="align_corners"),
    resize("cubic", IMAGE, scales=f32(1, 1, 1.5, 0.8), mode="cubic", cubic_coeff_a=-0.5,
           exclude_outside=1),
    resize("antialias", IMAGE, sizes=[3, 4], axes=[2, 3], mode="cubic", antialias=1,
           exclude_outside=1),
    resize("aspect", IMAGE, sizes=[5, 5], axes=[2, 3], mode="linear",
           keep_aspect_ratio_policy="not_smaller"),
    resize("crop", IMAGE, roi=f32(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8), scales=f32(1, 1, 1.5, 2),
           mode="linear", transformation="tf_crop_and_resize", extrapolation_value=7.0),
    Row("Resize", IMAGE, f32(1, 1, 0.6, 1.5), tag="opset10", opset=10),
    Row("Upsample", IMAGE, f32(1, 1, 2, 1.5), opset=9, mode="linear"),
    Row("GridSample", IMAGE, GRID),
    Row("GridSample", IMAGE, GRID, tag="cubic", mode="cubic", padding_mode="reflection",
        align_corners=1),
    Row("GridSample", IMAGE, GRID, tag="nearest", mode="nearest", padding_mode="reflection"),
    Row("GridSample", floats("n", 2, "m", "k", "d"), floats("n", 2, 1, "m", 3), tag="3d",
        padding_mode="border"),
    Row("AffineGrid", floats(2, 2, 3), [2, 1, 3, 4]),
    Row("AffineGrid", floats(2, 3, 4), [2, 1, 2, 3, 4], tag="3d", align_corners=1),
    Row("DeformConv", floats("n", 4, 5, 4), floats(6, 2, 2, 3), floats("n", 24, 3, 2), floats(6),
        floats("n", 12, 3, 2), group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0]),
    Row("RoiAlign", floats(2, 2, "h", "w"), given(BOXES), given([1, 0, 1], np.int64),
        output_height=2, output_width=3),
    Row("RoiAlign", floats(2, 2, "h", "w"), given(BOXES), given([1, 0, 1], np.int64), tag="max",
        mode="max", output_height=2, sampling_ratio=2, spatial_scale=0.7,
        coordinate_transformation_mode="output_half_pixel"),
    Row("MaxRoiPool", floats(2, 2, "h", "w"), given(np.c_[[1, 0, 1], BOXES]), pooled_shape=[2, 3],
        spatial_scale=1.2, opset=21),
]  # fmt: skip
