"""The path from unlabelled nuclei to a table, with clicks simulated from the true masks."""

import tempfile
from collections.abc import Sequence

import numpy as np
from data import get_data_path, split_nuclei
from instances import score_instances
from measuring import scale_time
from results import record_result
from scipy import ndimage

from sksegment._annotation.session import AnnotationSession

MAX_CLICK_COUNT = 30
IMAGE_COUNT = 6
#: Select the image, outline every object, and mark the image as complete.
CLICKS_PER_IMAGE = 3
#: Train and measure.
FINAL_CLICK_COUNT = 2


def list_unmatched_points(labels: np.ndarray, other: np.ndarray) -> list[tuple[int, int]]:
    """Return the centres of the objects that match none in `other` at IoU 0.5, largest first."""
    areas = np.bincount(labels.ravel())
    other_areas = np.bincount(other.ravel())
    points = []
    for label in sorted(np.flatnonzero(areas[1:]) + 1, key=lambda label: -areas[label]):
        mask = labels == label
        overlaps = np.bincount(other[mask], minlength=len(other_areas))
        if not (2 * overlaps > areas[label] + other_areas - overlaps)[1:].any():
            distances = ndimage.distance_transform_edt(mask)
            row, column = np.unravel_index(distances.argmax(), mask.shape)
            points.append((int(column), int(row)))
    return points


def correct_outlines(session: AnnotationSession, truth: np.ndarray, max_click_count: int) -> int:
    """Remove wrong objects with up to half of the clicks, add missed ones, and count the clicks."""
    labels = session.annotation.labels
    wrong_points = list_unmatched_points(labels, truth)[: max_click_count // 2]
    for point in wrong_points:
        session.remove_object(point)
    missed_points = [(x, y) for x, y in list_unmatched_points(truth, labels) if not labels[y, x]]
    missed_points = missed_points[: max_click_count - len(wrong_points)]
    for point in missed_points:
        session.outline_object(point)
    return len(wrong_points) + len(missed_points)


def select_varied_images(true_labels: Sequence[np.ndarray]) -> list[int]:
    """Return evenly spaced quantiles of nucleus size, in place of the user's selection by eye."""
    areas = [np.median(np.unique_counts(labels[labels > 0]).counts) for labels in true_labels]
    groups = np.array_split(np.argsort(areas, stable=True), IMAGE_COUNT)
    return [int(group[len(group) // 2]) for group in groups]


def benchmark_thirty_clicks() -> None:
    (_, true_labels), (X_test, y_test) = split_nuclei()
    indices = select_varied_images(true_labels)
    click_count = IMAGE_COUNT * CLICKS_PER_IMAGE + FINAL_CLICK_COUNT
    with tempfile.TemporaryDirectory() as directory:
        images = get_data_path("dsb2018") / "train" / "images"
        session = AnnotationSession(images, directory, parameters={"random_state": 0})
        for position, index in enumerate(indices):
            session.select_sample(session.read_sample(index))
            session.outline_all_objects()
            budget = (MAX_CLICK_COUNT - click_count) // (IMAGE_COUNT - position)
            click_count += correct_outlines(session, np.asarray(true_labels[index]), budget)
            session.set_complete(True)
        session.train_model(scale_time(120))
        figures = score_instances(y_test, session.model.predict_iter(X_test))
    record_result(f"DSB 2018, from no labels with {click_count} simulated clicks", figures)
