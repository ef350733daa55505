"""The estimator for instance masks from boxes and points."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from sksegment._base.parameters import DEVICE, PATH
from sksegment._data.view import TransformedView, get_source
from sksegment._devices.config import DeviceConfig
from sksegment._io.checks import check_same_length
from sksegment._output.docs import OUTPUT_DOCS
from sksegment._output.inputs import find_inputs, resolve_root
from sksegment._output.writer import ResultWriter
from sksegment._postprocessing.measurements import concatenate_tables, measure_objects
from sksegment._prediction.base import INPUT_DOCS
from sksegment._preprocessing.preprocessor import InputPolicy, Preprocessor
from sksegment._targets.image_instances import check_instances
from sksegment._tasks.prompt.backend import PromptBackend
from sksegment._tasks.prompt.objects import DEFAULT_LABEL, ObjectFinder
from sksegment._tasks.prompt.predictor import (
    PromptLookup,
    PromptPostprocessor,
    PromptPredictor,
    check_sample_prompts,
)
from sksegment._tasks.prompt.prompts import ImagePrompts, PromptEntry, PromptsLike
from sksegment._tasks.prompt.weights import find_weights_version
from sksegment._utils.params import (
    BOOL,
    INT,
    POSITIVE_INT,
    UNIT_INTERVAL,
    Constraint,
    check_params,
    fill_docstring,
    is_int,
    param,
)
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.progress import is_progress_shown
from sksegment._utils.types import FilesLike, ImagesLike, Pretrained, TargetLike, Verbosity
from sksegment.metrics import instance_score

_PREPROCESSOR = Preprocessor(policy=InputPolicy(allow_nan=True))
_TILE_SIZE = Constraint("an int of at least 32", lambda value: is_int(value) and value >= 32)
_DOCS = INPUT_DOCS | OUTPUT_DOCS
_DOCS["prompts"] = """
    prompts : list, default=None
        For each image, None to find every object, or a dict with one entry for each object:

        - "boxes": (n, 4) as x1, y1, x2, y2. Four NaN mean that the object has no box.
        - "points": (n, 2) as x, y; or a list of n arrays of shape (n_points, 2).
        - "negative_points": a list of n arrays of points outside the object.
        - "labels": the class of each object, for tables and files.

        It needs "boxes" or "points". Other keys are ignored. See :doc:`/prompts`.
"""


@dataclass(kw_only=True, repr=False, eq=False)
class PromptSegmenter(BaseEstimator):
    """Instance masks from boxes or points, or of every object, with SAM 2 and no training.

    It needs the extra ``prompt``. Embeddings are cached, so further prompts for an image do not
    run the encoder again. See :doc:`/prompts`.

    Parameters
    ----------
    pretrained : bool, str or path, default=True
        True is ``facebook/sam2.1-hiera-tiny``, which is downloaded once. Otherwise, the name of
        another SAM 2 model on the Hugging Face Hub, or a directory with its files. False is a small
        random network for tests, whose masks are arbitrary.
    tile_size : int or "auto", default="auto"
        The side in pixels of the windows that are encoded. Smaller windows resolve smaller objects
        and take longer. A window grows for an object that exceeds it. "auto" follows the size of
        each box, and is 2,048 for points and 1,024 without prompts.
    points_per_side : int, default=32
        Without prompts, the side of the grid of points that is tried in each window.
    score_threshold : float, default=0.8
        Without prompts, the lowest predicted IoU of an object.
    device : str or torch.device, default="auto"
        "auto" takes CUDA, then MPS, then the CPU.
    precision : {"auto", "float32", "bfloat16", "float16"}, default="auto"
        The precision of the encoder. "auto" is mixed where the hardware has it natively.
    verbose : "auto" or bool, default="auto"
        "auto" shows a progress bar for long work in a terminal or notebook.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment import PromptSegmenter
    >>> X = np.zeros((1, 64, 64), np.uint8)
    >>> prompts = [{"boxes": [[4, 4, 20, 20], [30, 30, 60, 50]]}]
    >>> np.unique(PromptSegmenter(pretrained=False).predict(X, prompts)).tolist()
    [0, 1, 2]
    """

    pretrained: Pretrained = param(True, BOOL, PATH)
    tile_size: int | str = param("auto", "auto", _TILE_SIZE, role="prediction")
    points_per_side: int = param(32, POSITIVE_INT, role="prediction")
    score_threshold: float = param(0.8, UNIT_INTERVAL, role="prediction")
    device: str | torch.device = param("auto", "auto", DEVICE, role="runtime")
    precision: str = param("auto", "auto", "float32", "bfloat16", "float16")
    verbose: Verbosity = param("auto", "auto", BOOL, INT, role="runtime")

    @fill_docstring(_DOCS)
    def fit(self, X: ImagesLike, y: TargetLike | None = None) -> Self:
        """Validate the parameters and the images. Nothing is learned, so the call is optional.

        Parameters
        ----------
        {X}
        y : object, default=None
            Ignored.

        Returns
        -------
        self : object
            The unchanged estimator.
        """
        check_params(self)
        _PREPROCESSOR.validate_images(X)
        return self

    @fill_docstring(_DOCS)
    def predict(self, X: ImagesLike, prompts: PromptsLike | None = None) -> np.ndarray:
        """Segment the object of each prompt, or every object.

        Parameters
        ----------
        {X}
        {prompts}

        Returns
        -------
        labels : ndarray
            A label image for each image: 0 is the background, and k is the object of prompt k - 1,
            which has at least one pixel. They are stacked if `X` is one array, and otherwise in a
            1-D object array.
        """
        view, predictor = _prepare_prediction(self, X, prompts)
        return predictor.predict(view)

    @fill_docstring(_DOCS)
    def predict_iter(
        self, X: ImagesLike, prompts: PromptsLike | None = None
    ) -> Iterator[np.ndarray]:
        """Predict one image at a time, in constant memory. Both arguments may be generators.

        Parameters
        ----------
        {X}
        {prompts}

        Returns
        -------
        labels : iterator of ndarray
            Each image's entry of the result of `predict`.
        """
        if not isinstance(get_source(X), Iterator):
            view, predictor = _prepare_prediction(self, X, prompts)
            return predictor.predict_iter(view)
        check_params(self)
        _check_not_single_entry(prompts)
        views = _PREPROCESSOR.validate_stream(X)
        entries = repeat(None) if prompts is None else prompts
        pairs = zip(views, entries, strict=prompts is not None)
        return (self.predict(view, [entry])[0] for view, entry in pairs)

    @fill_docstring(_DOCS)
    def measure(self, X: ImagesLike, prompts: PromptsLike | None = None) -> pd.DataFrame:
        """Predict the objects, and measure each in its input image.

        Parameters
        ----------
        {X}
        {prompts}

        Returns
        -------
        table : DataFrame
            A row for each object, as in :doc:`/measurements`. ``class`` is the label of its prompt,
            or 1, and ``score`` is the IoU that the network predicts for its mask.
        """
        view, predictor = _prepare_prediction(self, X, prompts)
        tables = [
            measure_objects(objects, view.source.open_source(index), index)
            for index, (_, (objects,)) in enumerate(predictor.iter_results(view))
        ]
        return concatenate_tables(tables)

    @fill_docstring(_DOCS)
    def score(
        self,
        X: ImagesLike,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        *,
        prompts: PromptsLike | None = None,
    ) -> float:
        """Return :func:`~sksegment.metrics.instance_score`, the mean over IoUs from 0.5 to 0.9.

        Parameters
        ----------
        {X}
        {y}
        {prompts}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        view, predictor = _prepare_prediction(self, X, prompts)
        targets = check_instances(y, view.source)
        check_same_length(view, targets)
        return instance_score(targets, predictor.predict_iter(view), sample_weight=sample_weight)

    @fill_docstring(_DOCS)
    def predict_to_folder(
        self,
        X: FilesLike,
        folder: PathLike,
        *,
        prompts: PromptsLike | None = None,
        overwrite: bool = False,
        root: PathLike | None = None,
        outlines: str | None = None,
    ) -> list[Path]:
        """Predict image files, and write the files of ``InstanceSegmenter.predict_to_folder``.

        Parameters
        ----------
        {output}
        {prompts}
        outlines : {"imagej", "qupath"}, default=None
            Also write an ImageJ ROI archive or a QuPath GeoJSON file for each image.

        Returns
        -------
        paths : list of Path
            The label images, in the order of the images.
        """
        inputs: Any = find_inputs(X, 2, 1) if is_path(X) else X
        view = _PREPROCESSOR.validate_images(inputs)
        images = view.source
        root = resolve_root(root, X, images.items)
        entries = _list_entries(prompts, view)
        checked = [check_sample_prompts(images, *item) for item in enumerate(entries)]
        # The writer predicts subsets of the images, which share their items with `images`.
        entries_by_item = dict(zip(map(id, images.items), entries))
        predictor = _create_predictor(
            self, lambda subset, index: entries_by_item[id(subset.items[index])]
        )
        predictor = replace(predictor, postprocessor=_create_postprocessor(_list_classes(checked)))
        finder = predictor.finder
        settings = (finder.tile_size, finder.points_per_side, finder.score_threshold)
        identity = (finder.backend.version, settings, view.transforms, prompts is None or checked)
        digest = joblib.hash(identity)
        writer = ResultWriter(
            predictor, folder, model_digest=digest, outlines=outlines, overwrite=overwrite
        )
        return writer.write(view, root)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags


def _check_not_single_entry(prompts: object) -> None:
    if isinstance(prompts, Mapping):
        raise ValueError("prompts must have one entry for each image. Wrap a dict in a list.")


def _list_entries(prompts: PromptsLike | None, images: Sized) -> list[PromptEntry]:
    _check_not_single_entry(prompts)
    entries: list[PromptEntry] = [None] * len(images) if prompts is None else list(prompts)
    check_same_length(images, entries, "prompts")
    return entries


def _prepare_prediction(
    segmenter: PromptSegmenter, X: ImagesLike, prompts: PromptsLike | None
) -> tuple[TransformedView, PromptPredictor]:
    view = _PREPROCESSOR.validate_images(X)
    entries = _list_entries(prompts, view)
    return view, _create_predictor(segmenter, lambda _, index: entries[index])


def _list_classes(all_prompts: list[ImagePrompts | None]) -> np.ndarray:
    labels: set[Any] = set()
    for prompts in all_prompts:
        if prompts is not None and prompts.labels is not None:
            labels.update(prompts.labels.tolist())
        elif prompts is None or prompts.objects:
            labels.add(DEFAULT_LABEL)
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(
            'The prompts mix class names with numbers or no classes. Pass "labels" for every '
            "image, all of one type."
        )
    return np.array(sorted(labels))


def _create_postprocessor(classes: ArrayLike) -> PromptPostprocessor:
    return PromptPostprocessor(classes=np.asarray(classes), target_form="image")


def _create_predictor(segmenter: PromptSegmenter, get_prompts: PromptLookup) -> PromptPredictor:
    check_params(segmenter)
    config = DeviceConfig.from_params(segmenter.device, segmenter.precision)
    backend = PromptBackend(find_weights_version(segmenter.pretrained), config)
    show_progress = is_progress_shown(segmenter.verbose)
    finder = ObjectFinder(
        backend=backend,
        tile_size=segmenter.tile_size,
        points_per_side=segmenter.points_per_side,
        score_threshold=segmenter.score_threshold,
        verbose=show_progress and "auto",
    )
    postprocessor = _create_postprocessor([DEFAULT_LABEL])
    return PromptPredictor(
        _PREPROCESSOR, backend, postprocessor, show_progress, finder=finder, get_prompts=get_prompts
    )
