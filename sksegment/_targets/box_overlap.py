"""Sparse box overlaps, greedy matching and non-maximum suppression, in output-sensitive time."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from sksegment._targets.boxes import Boxes, compute_areas, compute_centers

#: The score threshold for ranking metrics. Boxes below it do not change their results.
RANKING_THRESHOLD = 0.001


class BoxOverlaps(NamedTuple):
    """Pairs of overlapping boxes, as row indices into two tables."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray
    #: The intersection over the area of the first box.
    coverage: np.ndarray

    def where(self, pairs: np.ndarray) -> "BoxOverlaps":
        return BoxOverlaps(*(column[pairs] for column in self))


def _compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low = np.maximum(first[..., :2], second[..., :2])
    high = np.minimum(first[..., 2:], second[..., 2:])
    return (high - low).clip(0).prod(axis=-1)


def compute_paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the elementwise IoU of boxes whose leading axes broadcast."""
    intersections = _compute_intersections(first, second)
    return intersections / np.maximum(
        compute_areas(first) + compute_areas(second) - intersections, 1e-12
    )


def _find_neighbors(
    queries: np.ndarray, radii: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `queries` and `points` that are within `radii` on every axis."""
    from scipy.spatial import KDTree

    neighbors = KDTree(points).query_ball_point(queries, radii, p=np.inf, return_sorted=False)
    rows = np.repeat(np.arange(len(queries)), [len(indices) for indices in neighbors])
    return rows, np.fromiter(chain.from_iterable(neighbors), np.intp, len(rows))


def find_box_overlaps(
    first: np.ndarray,
    second: np.ndarray,
    first_groups: np.ndarray | int = 0,
    second_groups: np.ndarray | int = 0,
    *,
    iou_threshold: float = 0.0,
) -> BoxOverlaps:
    """Return the same-group pairs of `first` and `second` whose IoU exceeds `iou_threshold`."""
    first = first.astype(np.float64, copy=False)
    second = second.astype(np.float64, copy=False)
    first_sides = (first[:, 2:] - first[:, :2]).max(axis=1)
    second_sides = (second[:, 2:] - second[:, :2]).max(axis=1)
    # A third coordinate separates the groups by more than any search radius.
    gap = 2.0 * max(first_sides.max(initial=1), second_sides.max(initial=1))
    first_points = np.column_stack(
        [compute_centers(first), np.full(len(first), gap) * first_groups]
    )
    second_points = np.column_stack(
        [compute_centers(second), np.full(len(second), gap) * second_groups]
    )

    # The centers of a pair are closer than (1 - IoU) times the longest side of the two boxes. Each
    # pair is found from its larger box, so one huge box does not widen the search of the others.
    i, j = _find_neighbors(first_points, (1 - iou_threshold) * first_sides, second_points)
    n, m = _find_neighbors(second_points, (1 - iou_threshold) * second_sides, first_points)
    first_is_larger = first_sides[i] >= second_sides[j]
    second_is_larger = second_sides[n] > first_sides[m]
    i = np.concatenate([i[first_is_larger], m[second_is_larger]])
    j = np.concatenate([j[first_is_larger], n[second_is_larger]])

    intersections = _compute_intersections(first[i], second[j])
    i, j, intersections = (column[intersections > 0] for column in (i, j, intersections))
    first_areas = compute_areas(first)[i]
    unions = first_areas + compute_areas(second)[j] - intersections
    overlaps = BoxOverlaps(i, j, intersections / unions, intersections / first_areas)
    return overlaps.where(overlaps.iou > iou_threshold)


def group_by_image_and_label(first: Boxes, second: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Return for the boxes of both tables a group id that identifies their image and label."""
    if not (len(first.image) and len(second.image)):  # empty labels have an arbitrary dtype
        return np.zeros(len(first.image), np.intp), np.zeros(len(second.image), np.intp)
    labels, indices = np.unique(np.concatenate([first.labels, second.labels]), return_inverse=True)
    groups = np.concatenate([first.image, second.image]) * len(labels) + indices
    return groups[: len(first.image)], groups[len(first.image) :]


def find_class_overlaps(predicted: Boxes, true: Boxes) -> BoxOverlaps:
    """Return the overlaps of `predicted` boxes with `true` boxes of the same image and label."""
    return find_box_overlaps(predicted.xyxy, true.xyxy, *group_by_image_and_label(predicted, true))


def match_greedily(overlaps: BoxOverlaps, ranks: np.ndarray) -> BoxOverlaps:
    """Match each first box, in order of `ranks`, to the unmatched second box of highest IoU."""
    # As in COCO, ties go to the later box.
    ordered = overlaps.where(np.lexsort((-overlaps.second, -overlaps.iou, ranks[overlaps.first])))
    matched_first: set[int] = set()
    matched_second: set[int] = set()
    matches = []
    for pair, (first, second) in enumerate(zip(ordered.first.tolist(), ordered.second.tolist())):
        if first not in matched_first and second not in matched_second:
            matched_first.add(first)
            matched_second.add(second)
            matches.append(pair)
    return ordered.where(np.array(matches, np.intp))


def _rank_by_score(scores: np.ndarray) -> np.ndarray:
    """Return the rank of each score, from 0 for the highest. Ties keep their order."""
    return np.argsort(np.argsort(-scores, kind="stable"))


class MatchResult(NamedTuple):
    """(thresholds, predictions) flags for true positives, and for predictions that are scored."""

    is_true_positive: np.ndarray
    is_scored: np.ndarray


def is_ignored_box(true: Boxes) -> np.ndarray:
    """Flag crowd and difficult boxes, which are neither true positives nor false negatives."""
    return true.is_crowd | true.is_difficult


def match_predictions(true: Boxes, predicted: Boxes, thresholds: np.ndarray) -> MatchResult:
    """Match `predicted` to `true` boxes as COCO does, at each of the IoU `thresholds`."""
    overlaps = find_class_overlaps(predicted, true)
    is_ignored = is_ignored_box(true)[overlaps.second]
    ranks = _rank_by_score(predicted.scores)
    is_matched = np.zeros((len(thresholds), len(ranks)), bool)
    is_scored = np.ones_like(is_matched)
    for row, threshold in enumerate(np.minimum(thresholds, 1 - 1e-10)):  # tolerate rounding at 1
        is_scored[row, overlaps.first[is_ignored & (overlaps.coverage >= threshold)]] = False
        candidates = overlaps.where(~is_ignored & (overlaps.iou >= threshold))
        is_matched[row, match_greedily(candidates, ranks).first] = True
    return MatchResult(is_matched, is_scored | is_matched)


def suppress_duplicates(overlaps: BoxOverlaps, scores: np.ndarray) -> np.ndarray:
    """Flag the boxes that greedy non-maximum suppression over the pairs in `overlaps` keeps."""
    ranks = _rank_by_score(scores)
    pairs = overlaps.where(ranks[overlaps.first] < ranks[overlaps.second])
    pairs = pairs.where(np.argsort(ranks[pairs.first]))
    is_kept = [True] * len(scores)
    for higher, lower in zip(pairs.first.tolist(), pairs.second.tolist()):
        if is_kept[higher]:
            is_kept[lower] = False
    return np.array(is_kept, bool)


def find_duplicates(xyxy: np.ndarray, groups: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Flag the boxes whose IoU with any earlier box of their group exceeds `iou_threshold`."""
    overlaps = find_box_overlaps(xyxy, xyxy, groups, groups, iou_threshold=iou_threshold)
    is_duplicate = np.zeros(len(xyxy), bool)
    is_duplicate[overlaps.second[overlaps.first < overlaps.second]] = True
    return is_duplicate
