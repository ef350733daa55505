"""The logic of the napari plugin, without Qt."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tifffile

import sksegment
from sksegment._annotation.layout import OutputLayout
from sksegment._annotation.store import Annotation, AnnotationFile
from sksegment._utils.params import check_param
from sksegment._utils.paths import PathLike, atomic_path
from sksegment._utils.types import FilesLike
from sksegment.datasets import read_image

if TYPE_CHECKING:
    import pandas as pd

#: (x, y), in which integers are pixel centres.
type Point = tuple[float, float]
#: Takes the completed fraction of the work. It cancels the work by raising an exception.
type ProgressCallback = Callable[[float], None]

DEFAULT_MAX_TIME = 300
#: About a second of training on a CPU, which is the delay of a cancellation.
_STEPS_PER_CALLBACK = 5
#: A proposed object is a duplicate if more than this fraction of its pixels is already marked.
_MAX_MARKED_FRACTION = 0.5


def _ignore_progress(fraction: float) -> None:
    pass


@dataclass(frozen=True)
class _Prompt:
    """The clicks and the box of one object."""

    label: int
    box: Sequence[float] | None = None
    points: tuple[Point, ...] = ()
    negative_points: tuple[Point, ...] = ()

    def to_dict(self) -> dict[str, object]:
        prompts: dict[str, object] = {
            "points": [np.reshape(self.points, (-1, 2))],
            "negative_points": [np.reshape(self.negative_points, (-1, 2))],
        }
        return prompts if self.box is None else prompts | {"boxes": np.array([self.box])}


@dataclass(frozen=True)
class _Edit:
    """A change of the labels at flat `indices`."""

    indices: np.ndarray
    old_values: np.ndarray
    new_values: np.ndarray
    prompt: _Prompt | None


@dataclass
class Sample:
    index: int
    image: np.ndarray
    file: AnnotationFile
    prediction: np.ndarray | None = None
    edits: list[_Edit] = field(default_factory=list)


class AnnotationSession:
    """Label `images` one at a time, and train a model on the labels.

    `task` is "instances", "masks", or "auto" for that of the saved labels. `parameters` are those
    of the trained estimator. Every method that changes the labels also saves them.
    """

    def __init__(
        self,
        images: FilesLike,
        output_directory: PathLike | None = None,
        *,
        task: str = "auto",
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        check_param("task", task, "auto", "instances", "masks")
        self.layout = OutputLayout(images, output_directory)
        self.task = self.layout.resolve_task(task)
        self.parameters = dict(parameters or {})
        self.model: Any = None
        self.sample = self.read_sample(0)
        self.layout.label_directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def prompt_segmenter(self) -> Any:
        return sksegment.PromptSegmenter(verbose=False)

    @property
    def annotation(self) -> Annotation:
        return self.sample.file.annotation

    def read_sample(self, index: int) -> Sample:
        """Read an image and its labels, without selecting it."""
        image = read_image(self.layout.image_paths[index])
        file = AnnotationFile(self.layout.label_paths[index], image, self.task)
        return Sample(index, image, file)

    def select_sample(self, sample: Sample) -> None:
        """Make `sample` current. If the current labels cannot be saved, they stay current."""
        self.save_labels()
        if sample.index != self.sample.index:
            self.sample = sample

    def save_labels(self) -> None:
        self.sample.file.save()

    def save_or_recover_labels(self) -> Path | None:
        """Save the labels. If that fails, write them to a temporary file and return its path."""
        file = self.sample.file
        try:
            file.save()
        except OSError:
            path = Path(tempfile.mkdtemp(prefix="sksegment-labels-"), file.path.name)
            file.write_copy(path, file.annotation)
            return path
        return None

    def set_complete(self, is_complete: bool) -> None:
        self.annotation.is_complete = is_complete
        self.save_labels()

    def outline_object(
        self, point: Point | None = None, box: Sequence[float] | None = None, label: int = 1
    ) -> None:
        """Add the object at `point` or in the xyxy `box`. For masks, `label` is its class."""
        if self.task == "instances":
            label = int(self.annotation.labels.max()) + 1
        prompt = _Prompt(label, box, () if point is None else (point,))
        self._add_object(self._predict_object(prompt), prompt)

    def refine_object(self, point: Point, *, is_inside: bool) -> None:
        """Outline the last object again, with `point` inside or outside it."""
        prompt = self.sample.edits[-1].prompt if self.sample.edits else None
        if prompt is None:
            raise ValueError("There is no outline to refine. First click an object or drag a box.")
        if is_inside:
            prompt = replace(prompt, points=(*prompt.points, point))
        else:
            prompt = replace(prompt, negative_points=(*prompt.negative_points, point))
        mask = self._predict_object(prompt)
        self._revert_edit()
        self._add_object(mask, prompt)

    def remove_object(self, point: Point) -> None:
        """Unlabel the instance, or the connected region of a class, at `point`."""
        from skimage.segmentation import flood

        labels = self.annotation.labels
        pixel = round(point[1]), round(point[0])
        if labels[pixel] > 0:
            mask = labels == labels[pixel] if self.task == "instances" else flood(labels, pixel)
            self._apply_edit(mask, 0)

    def outline_all_objects(self, report_progress: ProgressCallback = _ignore_progress) -> None:
        if self.task != "instances":
            raise ValueError('Outlining every object needs the task "instances"; got "masks".')
        objects = self.prompt_segmenter.predict([self.sample.image])[0]
        report_progress(1)
        self._merge_labels(objects, self.prompt_segmenter)

    def undo_edit(self) -> None:
        """Revert the last outline, removal or accepted prediction, but no later strokes."""
        if self.sample.edits:
            self._revert_edit()
            self.save_labels()

    def train_model(
        self,
        max_time: float = DEFAULT_MAX_TIME,
        report_progress: ProgressCallback = _ignore_progress,
    ) -> Path:
        """Fit a new model on all saved labels, and return the path of its file."""
        self.save_labels()
        layout = self.layout
        indices = [index for index, path in enumerate(layout.label_paths) if path.exists()]
        targets = [tifffile.imread(layout.label_paths[index]) for index in indices]
        if not any((target > 0).any() for target in targets):
            raise ValueError("No image has a label. Outline an object or paint a stroke first.")
        classes = {label for target in targets for label in np.unique(target[target >= 0])}
        if 0 not in classes and (self.task == "instances" or len(classes) < 2):
            raise ValueError(
                "No pixel is labelled as background. Paint some background around the objects, or "
                "mark an image as complete once all of its objects are labelled."
            )
        start_time = time.monotonic()

        def report_elapsed_time(estimator: object) -> None:
            report_progress(min(1, (time.monotonic() - start_time) / max_time))

        if self.task == "instances":
            model: Any = sksegment.InstanceSegmenter()
        else:
            model = sksegment.FeatureSegmenter(ignore_index=None)
        model.set_params(max_time=max_time, validation_interval=_STEPS_PER_CALLBACK, verbose=False)
        model.set_params(**self.parameters).set_params(callbacks=report_elapsed_time)
        report_progress(0)
        model.fit([layout.image_paths[index] for index in indices], targets)
        report_progress(1)
        self.model = model.set_params(callbacks=None)
        self.sample.prediction = None
        path = layout.choose_new_path("model", ".safetensors")
        sksegment.save_model(model, path)
        return path

    def predict_labels(self) -> None:
        prediction = self._load_model().predict([self.layout.image_paths[self.sample.index]])[0]
        self.sample.prediction = np.asarray(prediction, np.int32).clip(0)

    def accept_prediction(self) -> None:
        """Copy the prediction to the pixels that are not marked yet."""
        if self.sample.prediction is None:
            self.predict_labels()
        assert self.sample.prediction is not None
        self._merge_labels(self.sample.prediction, self.model)
        self.sample.prediction = None

    def measure_images(
        self, report_progress: ProgressCallback = _ignore_progress
    ) -> "tuple[pd.DataFrame, Path]":
        """Measure the model's objects in all images. Return the table and its CSV file."""
        from sksegment._postprocessing.measurements import concatenate_tables

        model = self._load_model()
        tables = []
        for name, image_path in zip(self.layout.names, self.layout.image_paths):
            frame = model.measure([image_path]).assign(image=name)
            tables.append({column: values.to_numpy() for column, values in frame.items()})
            report_progress(len(tables) / len(self.layout.names))
        table = concatenate_tables(tables)
        path = self.layout.choose_new_path("measurements", ".csv")
        with atomic_path(path) as temporary_path:
            table.to_csv(temporary_path, index=False)
        return table, path

    def _load_model(self) -> Any:
        if self.model is None:
            path = self.layout.find_latest_path("model", ".safetensors")
            if path is None:
                raise ValueError(f"{self.layout.directory} has no model. Train one first.")
            self.model = sksegment.load_model(path)
        return self.model

    def _predict_object(self, prompt: _Prompt) -> np.ndarray:
        return self.prompt_segmenter.predict([self.sample.image], [prompt.to_dict()])[0] > 0

    def _add_object(self, mask: np.ndarray, prompt: _Prompt) -> None:
        self.annotation.model_names.add(type(self.prompt_segmenter).__name__)
        self._apply_edit(mask & (self.annotation.labels == 0), prompt.label, prompt)

    def _merge_labels(self, proposed: np.ndarray, model: object) -> None:
        """Add the `proposed` labels of `model` where the user has marked nothing."""
        annotation = self.annotation
        is_marked = (annotation.labels > 0) | (annotation.background > 0)
        if self.task == "instances":
            areas = np.bincount(proposed.ravel())
            marked_areas = np.bincount(proposed[is_marked], minlength=len(areas))
            is_new = (areas > 0) & (marked_areas <= _MAX_MARKED_FRACTION * areas)
            is_new[0] = False
            proposed = np.where(is_new, annotation.labels.max() + is_new.cumsum(), 0)[proposed]
        mask = (proposed > 0) & ~is_marked
        if mask.any():
            annotation.model_names.add(type(model).__name__)
            self._apply_edit(mask, proposed[mask])

    def _apply_edit(
        self, mask: np.ndarray, values: np.ndarray | int, prompt: _Prompt | None = None
    ) -> None:
        labels = self.annotation.labels
        old_values = labels[mask]
        labels[mask] = values
        self.sample.edits.append(_Edit(np.flatnonzero(mask), old_values, labels[mask], prompt))
        self.save_labels()

    def _revert_edit(self) -> None:
        edit = self.sample.edits.pop()
        labels = self.annotation.labels
        is_unchanged = labels.flat[edit.indices] == edit.new_values
        labels.flat[edit.indices[is_unchanged]] = edit.old_values[is_unchanged]
