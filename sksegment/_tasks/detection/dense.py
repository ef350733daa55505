"""A one-stage, anchor-free detector, in which each cell of a grid predicts scores and a box."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._data.batch import to_tensor_like
from sksegment._data.patches import round_up_sizes
from sksegment._models.decoder import SkipDecoder
from sksegment._models.layers import (
    Network,
    disable_autocast,
    make_conv_block,
    pad_to_multiple,
    upsample_logits,
)
from sksegment._models.transformer import create_encoder
from sksegment._postprocessing.boxes import Candidates, Detections
from sksegment._targets.boxes import Boxes, compute_centers
from sksegment._tasks.detection.box_tensors import (
    compute_generalized_iou,
    compute_iou,
    gather_boxes,
)
from sksegment._tasks.detection.network import DetectionNetwork
from sksegment._tasks.detection.task import NetworkTask
from sksegment._utils.types import Pretrained, Size

_STRIDE = 8
_WIDTHS = {32: 128, 16: 96, _STRIDE: 64}
#: Beside a transformer, a wider decoder costs little.
_TRANSFORMER_WIDTHS = {16: 192, _STRIDE: 128}
#: Scores start near 0.02, because most cells are background.
_INITIAL_LOGIT = -4.0
#: The standard deviation of an object's Gaussian as a fraction of its box, and its pixel minimum.
_STD_FRACTION = 0.16
_MIN_STD = 0.4 * _STRIDE
#: Beyond this many standard deviations, a Gaussian is below 0.0004 and is truncated.
_TRUNCATION = 4
#: Cells with a lower heatmap value see too little of an object to regress its box.
_MIN_BOX_HEATMAP = 0.05
#: The fraction of a cell's target score that depends on its IoU, so that accurate boxes rank first.
_IOU_FRACTION = 0.4
VOTERS_PER_PEAK = 4


class DenseDetector(DetectionNetwork):
    is_exportable = True

    def __init__(
        self,
        n_bands: int,
        n_classes: int,
        *,
        pretrained: Pretrained,
        encoder: str,
        frozen: int,
        most: int,
        token_size: int | None = None,
    ) -> None:
        """`most` is the minimum peak count, and the row count of an exported graph's outputs."""
        super().__init__(n_bands)
        self.encoder = create_encoder(encoder, n_bands, pretrained, frozen, token_size)
        self.most = most
        self.size_multiple = self.encoder.size_multiple
        self.bytes_per_pixel += self.encoder.bytes_per_pixel
        self.max_window_pixels = self.encoder.max_window_pixels
        widths = _WIDTHS if token_size is None else _TRANSFORMER_WIDTHS
        self.decoder = SkipDecoder(self.encoder, n_bands, widths)
        width = widths[_STRIDE]
        self.tower = make_conv_block(width, width)
        self.class_head = nn.Conv2d(width, n_classes, 1)
        self.box_head = nn.Conv2d(width, 4, 1)
        self.coarse_box_head = nn.Conv2d(self.decoder.widths[0], 4, 1)
        assert self.class_head.bias is not None
        nn.init.constant_(self.class_head.bias, _INITIAL_LOGIT)
        for head in (self.box_head, self.coarse_box_head):
            nn.init.zeros_(head.weight)

    def get_head_modules(self) -> list[nn.Module]:
        return [self.class_head, self.box_head, self.coarse_box_head]

    def forward(self, images: Tensor, raw: bool = False) -> tuple[Tensor, Tensor] | Candidates:
        """With `raw`, return the (n, cells, classes) logits and the (n, cells, 4) boxes."""
        images = pad_to_multiple(self.standardize_images(images), self.size_multiple)
        levels = self.decoder(images, self.encoder(images))
        features = self.tower(levels[-1]).float()
        with disable_autocast(images):
            logits = self.class_head(features)
            coarse = upsample_logits(self.coarse_box_head(levels[0].float()), logits.shape[2:])
            boxes = _decode_distances(self.box_head(features) + coarse)
            if raw:
                return logits.flatten(2).transpose(1, 2), boxes
            return self._find_candidates(logits.sigmoid(), boxes)

    def _find_candidates(self, scores: Tensor, boxes: Tensor) -> Candidates:
        # Peaks are at least two cells apart. In an export, the count is symbolic.
        count = cast(int, torch.sym_max(self.most, boxes.shape[1] // 4))
        peak_scores = scores * (scores == functional.max_pool2d(scores, 3, 1, 1))
        voters = _select_top_cells(scores, boxes, VOTERS_PER_PEAK * count)
        return Candidates(*_select_top_cells(peak_scores, boxes, count), *voters)


def _select_top_cells(scores: Tensor, boxes: Tensor, count: int) -> Detections:
    cell_count = boxes.shape[1]
    padded_scores = functional.pad(scores.flatten(1), (0, count))  # for images with too few cells
    top_scores, indices = padded_scores.topk(count, dim=1)
    class_indices = indices // cell_count
    cells = indices - class_indices * cell_count  # ONNX export has no modulo by a dynamic size
    class_indices = class_indices.clamp_max(scores.shape[1] - 1)
    return Detections(class_indices, gather_boxes(boxes, cells), top_scores)


def _decode_distances(log_distances: Tensor) -> Tensor:
    """Return each cell's box, from the logarithms of its distances to the four sides."""
    # A cell may be just outside a small box, so distances start one stride below zero. The clamp
    # prevents an overflow early in training.
    distances = 4 * (0.5 * log_distances).clamp_max(7).exp() - 1
    distances = distances.flatten(2).transpose(1, 2) * _STRIDE
    y, x = (
        torch.arange(length, device=distances.device) * _STRIDE + _STRIDE / 2
        for length in log_distances.shape[2:]
    )
    centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)
    return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=2)


class CellTargets(NamedTuple):
    """For each of the (n, cells), the object whose Gaussian is highest there."""

    boxes: Tensor
    class_indices: Tensor
    class_weights: Tensor
    #: The value of that Gaussian, which is 1 at the cell nearest to the object's centre.
    heatmap: Tensor
    box_weights: Tensor


def _render_gaussians(boxes: Boxes, grid_size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the box index, the flat cell index and the value, for each cell of each Gaussian."""
    last_cell = np.array(grid_size[::-1]) - 1
    # In units of cells, whose centres are integers.
    centers = compute_centers(boxes.xyxy) / _STRIDE - 0.5
    stds = (_STD_FRACTION * (boxes.xyxy[:, 2:] - boxes.xyxy[:, :2])).clip(_MIN_STD) / _STRIDE
    peaks = np.rint(centers).clip(0, last_cell)
    radii = np.ceil(_TRUNCATION * stds)
    starts = (peaks - radii).clip(0, last_cell).astype(np.intp)
    extents = (peaks + radii).clip(0, last_cell).astype(np.intp) - starts + 1
    cell_counts = extents.prod(axis=1)
    rows = np.repeat(np.arange(len(cell_counts)), cell_counts)
    offsets = np.arange(len(rows)) - (np.cumsum(cell_counts) - cell_counts)[rows]
    y_offsets, x_offsets = np.divmod(offsets, extents[rows, 0])
    x = starts[rows, 0] + x_offsets
    y = starts[rows, 1] + y_offsets
    squared_distances = np.square((x - centers[rows, 0]) / stds[rows, 0])
    squared_distances += np.square((y - centers[rows, 1]) / stds[rows, 1])
    peak_distances = np.square((peaks - centers) / stds).sum(axis=1)
    cells = (boxes.image[rows] * grid_size[0] + y) * grid_size[1] + x
    return rows, cells, np.exp((peak_distances[rows] - squared_distances) / 2)


class DenseTask(NetworkTask):
    default_box_weight = 2.0
    has_weighted_loss = True

    def _encode_boxes(self, network: Network, images: Tensor, boxes: Boxes) -> CellTargets:
        padded_size = round_up_sizes(images.shape[1:3], network.size_multiples[0])
        grid_size = tuple(length // _STRIDE for length in padded_size)
        rows, cells, values = _render_gaussians(boxes, grid_size)
        # Large objects cover more cells. With the root, their weight grows less than in proportion.
        normalizers = np.sqrt(np.bincount(rows, values, len(boxes.image)).clip(1))

        heatmap = np.zeros(len(images) * grid_size[0] * grid_size[1])
        np.maximum.at(heatmap, cells, values)
        is_highest = values == heatmap[cells]
        cells, first_indices = np.unique(cells[is_highest], return_index=True)
        rows = rows[is_highest][first_indices]
        values = heatmap[cells]
        class_indices = self.encode_labels(boxes)[rows]
        class_weights = self.class_weights[class_indices]
        box_weights = values * (values > _MIN_BOX_HEATMAP) * class_weights / normalizers[rows]

        table = np.tile(np.array([0, 0, 1, 1, 0, 1, 0, 0], np.float32), (len(heatmap), 1))
        columns = [boxes.xyxy[rows], class_indices, class_weights, values, box_weights]
        table[cells] = np.column_stack(columns)
        table_by_image = table.reshape(len(images), -1, table.shape[1])
        tensor = to_tensor_like(table_by_image, images.new_empty(0).float())
        return CellTargets(tensor[..., :4], tensor[..., 4].long(), *tensor[..., 5:].unbind(2))

    def compute_loss(self, network: nn.Module, images: Tensor, targets: CellTargets) -> Tensor:
        """Return a generalized IoU loss, plus a quality focal loss on the heatmap and the IoU."""
        logits, boxes = network(images, raw=True)
        box_losses = 1 - compute_generalized_iou(boxes, targets.boxes)
        box_weights = targets.box_weights
        box_loss = (box_weights * box_losses).sum() / box_weights.sum().clamp_min(1e-6)

        iou_factor = 1 - _IOU_FRACTION + _IOU_FRACTION * compute_iou(boxes.detach(), targets.boxes)
        all_classes = torch.arange(logits.shape[2], device=logits.device)
        is_true_class = targets.class_indices[..., None] == all_classes
        quality = is_true_class * (targets.heatmap * iou_factor)[..., None]
        losses = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        losses = losses * (logits.sigmoid() - quality).square()  # downweights the many easy cells
        losses = losses * (1 + (targets.class_weights - 1) * targets.heatmap)[..., None]
        return self.box_weight * box_loss + losses.sum() / quality.sum().clamp_min(1)
