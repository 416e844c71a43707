"""Cases, as in `op_cases`, for colours, crops and boxes."""

import numpy as np

from tests.tf.models import ints, normal
from tests.tf.op_cases import IMAGE, TIES, call, case, raw

COLOURS = np.float32(
    [*abs(np.tanh(normal(12, 3))), [0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0.2, 1, 1]]
).reshape(2, 2, 4, 3)
call("AdjustContrastv2", IMAGE, np.float32(1.7))
call("RGBToHSV", COLOURS[0])
call("HSVToRGB", COLOURS)
for x, amount in ((COLOURS, 0.3), (COLOURS * 255 - 60, -0.8), (COLOURS[0], 1.9)):
    call("AdjustHue", x, np.float32(amount), atol=1e-4)
    call("AdjustSaturation", x, np.float32(amount), atol=1e-4)

CROPS = np.float32([[0, 0, 1, 1], [0.83, 0.21, 0.12, 0.67], [-0.3, 0.4, 0.6, 1.4]])
for method in ("bilinear", "nearest"):
    call(
        "CropAndResize",
        IMAGE,
        CROPS,
        ints([1, 0, 1]),
        crop_size=[3, 5],
        method=method,
        extrapolation_value=2.0,
        atol=1e-4,
    )
call("CropAndResize", (abs(IMAGE) * 9).astype(np.uint8), CROPS, ints([1, 0, 1]), ints([1, 2]), atol=1e-4)
for size in ([3, 13], [1, 4]):
    call("ResizeArea", IMAGE, size=size)
    call("ResizeArea", IMAGE, ints(size), align_corners=True)
call("ResizeArea", IMAGE[:, :1], size=[2, 9], align_corners=True)
case("ResizeBilinear", lambda size: raw.ResizeBilinear(images=IMAGE, size=size), ints([3, 9]))

WINDOW = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 3, 1]}
call("MaxPoolWithArgmax", IMAGE, padding="SAME", **WINDOW)
call("MaxPoolWithArgmax", IMAGE, padding="VALID", include_batch_in_index=True, **WINDOW)
call("MaxPoolWithArgmax", TIES[None, ..., None], padding="SAME", **WINDOW)
call("MaxPool", IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID")

# Some have their corners the other way round, one is empty, and two scores are equal.
BOXES = np.float32(
    [*(normal(11, 4) * 0.15 + [0.2, 0.2, 0.7, 0.7]), [0.7, 0.8, 0.1, 0.2], [0.4, 0.4, 0.4, 0.6]]
)
SCORES, HALF = np.float32([*normal(11), 0.25, 0.25]), np.float32(0.5)
call("NonMaxSuppression", BOXES, SCORES, ints(20), iou_threshold=0.4)
call("NonMaxSuppressionV2", BOXES, SCORES, ints(3), HALF)
call("NonMaxSuppressionV2", BOXES[:0], SCORES[:0], ints(3), HALF)
call("NonMaxSuppressionV3", BOXES, SCORES, ints(0), HALF, HALF)
call("NonMaxSuppressionV4", BOXES, SCORES, ints(9), HALF, np.float32(0.1), pad_to_max_output_size=True)
for sigma, lowest in ((0, -9), (0.3, 0.1), (0.3, -9)):
    call("NonMaxSuppressionV5", BOXES, SCORES, ints(12), HALF, np.float32(lowest), np.float32(sigma))
for kinds, total, options in ((1, 5, {}), (3, 20, {"pad_per_class": True, "clip_boxes": False})):
    boxes = np.float32(normal(2, 6, kinds, 4) * 0.2 + [0.1, 0.1, 0.9, 0.9])
    call("CombinedNonMaxSuppression", boxes, normal(2, 6, 3), ints(3), ints(total), HALF, -HALF, **options)
