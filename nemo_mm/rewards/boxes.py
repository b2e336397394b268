"""Find boxes in a text, and measure how well they cover the true ones."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

Boxes = NDArray[np.float64]
"""The corners x1, y1, x2, y2 of each box [N, 4]."""

_NUMBER = r"\s*(-?\d{1,12}(?:\.\d+)?)\s*"
_POINT = f"{_NUMBER},{_NUMBER}"
# Both [x1, y1, x2, y2] and Qwen2-VL's (x1,y1),(x2,y2).
_BOX = re.compile(rf"[\[(]{_POINT}(?:,|[\])]\s*,\s*[\[(]){_POINT}[\])]")


def find_boxes(text: str) -> Boxes:
    return np.array(_BOX.findall(text), dtype=np.float64).reshape(-1, 4)


def read_boxes(solution: Any) -> Boxes:
    """Read a record's box or boxes, given as numbers or as a text. An empty list means none."""
    boxes = find_boxes(str(solution))
    is_missing = not len(boxes) and str(solution).strip() != "[]"
    if is_missing or (boxes[:, 2:] <= boxes[:, :2]).any():
        raise DataError(f"a box must be [x1, y1, x2, y2] with an area, not {quoted(solution)}")
    return boxes


def overlap(found: Boxes, true: Boxes) -> float:
    """Pair the boxes, the best overlap first, and average. A box without a partner counts as 0."""
    from torchvision.ops import box_iou

    if not len(found) or not len(true):
        return float(len(found) == len(true))
    # A box that ends before it starts is empty, and must not have a negative area.
    found = np.hstack([found[:, :2], np.maximum(found[:, :2], found[:, 2:])])
    table = box_iou(torch.from_numpy(found), torch.from_numpy(true)).numpy()  # [found, true]
    total = 0.0
    for _ in range(min(table.shape)):
        row, column = np.unravel_index(table.argmax(), table.shape)
        total += table[row, column]
        table[row, :] = table[:, column] = 0
    return float(total / max(table.shape))
