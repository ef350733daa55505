"""``sksegment evaluate``."""

import base64
import hashlib
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
import pandas as pd

import sksegment
from sksegment import metrics, plot
from sksegment._cli.console import make_printable
from sksegment._cli.dataset_detection import load_dataset
from sksegment._cli.figures import draw_prediction, render_png
from sksegment._cli.info import describe_model
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.models import LoadedModel, check_output_file
from sksegment._data.digests import compute_image_digests
from sksegment._prediction.base import get_predictor
from sksegment._preprocessing.alignment import align_volumes
from sksegment._targets.box_overlap import RANKING_THRESHOLD
from sksegment._targets.masks import compute_label_histogram, read_masks_with_schema
from sksegment._targets.multilabel import is_multilabel
from sksegment._utils.bunch import Bunch
from sksegment._utils.paths import atomic_path
from sksegment.metrics import Report

_REPORT_PREFIX = b"<!DOCTYPE html>\n<!-- sksegment report -->"
_WORST_IMAGE_COUNT = 6
#: The columns of the report's tables that the terminal shows, within 100 characters.
_PRINTED_RATES = ["object_precision", "object_recall", "image_recall", "image_false_alarms"]
_PRINTED_SCORES = ["iou", "dice", "ap", "instance_score_50", "mask_ap", "precision", "recall"]


def _score_masks(model: LoadedModel, dataset: Bunch) -> Report:
    axes = dataset.data.spatial_axes
    dataset.target = read_masks_with_schema(
        dataset.target, model.estimator.label_schema_, spatial_axes=axes
    )
    predicted = model.estimator.predict_iter(model.apply_steps(dataset.data))
    return metrics.evaluate_segmentation(dataset.target, predicted, target_names=model.estimator)


def _score_instances(model: LoadedModel, dataset: Bunch) -> Report:
    predicted = model.estimator.predict_iter(model.apply_steps(dataset.data))
    return metrics.evaluate_instances(dataset.target, predicted)


def _score_boxes(model: LoadedModel, dataset: Bunch) -> Report:
    detector = model.estimator
    user_threshold = detector.score_threshold
    threshold = detector.score_threshold_ if user_threshold == "auto" else user_threshold
    detector.set_params(score_threshold=min(threshold, RANKING_THRESHOLD))
    predictions = detector.predict(model.apply_steps(dataset.data))
    detector.set_params(score_threshold=user_threshold)
    return metrics.evaluate_detection(dataset.target, predictions, score_threshold=threshold)


def _score_classes(model: LoadedModel, dataset: Bunch) -> Report:
    classes = model.estimator.classes_.astype(str)  # directory names are strings
    probabilities = model.pipeline.predict_proba(dataset.data)
    true = dataset.target
    predicted = classes[probabilities.argmax(axis=1)]
    labels = pd.Index(np.union1d(classes, true), name="class")
    counts = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(counts, (labels.get_indexer(true), labels.get_indexer(predicted)), 1)
    true_positives = pd.Series(counts.diagonal(), labels)
    true_counts = counts.sum(axis=1)
    predicted_counts = counts.sum(axis=0)
    per_class = pd.DataFrame(
        {
            "precision": true_positives / predicted_counts,
            "recall": true_positives / true_counts,
            "f1": 2 * true_positives / (true_counts + predicted_counts),
            "images": true_counts,
        }
    )
    true_class_probabilities = (probabilities * (classes == true[:, None])).sum(axis=1)
    return Report(
        summary=pd.Series(
            {"accuracy": np.mean(true == predicted), "mean_f1": per_class["f1"].mean()}
        ),
        per_class=per_class,
        per_image=pd.DataFrame(
            {"true": true, "predicted": predicted, "p_true": true_class_probabilities}
        ),
        confusion=pd.DataFrame(counts, labels, labels),
    )


def _score_anomalies(model: LoadedModel, dataset: Bunch) -> Report:
    maps = model.estimator.predict_iter(model.apply_steps(dataset.data), proba=True)
    return metrics.evaluate_anomalies(dataset.target, maps, threshold=model.estimator.threshold_)


@dataclass(frozen=True)
class _Scorer:
    compute_report: Callable[[LoadedModel, Bunch], Report]
    #: The column of ``per_image`` that is lowest for the worst images.
    ranking_column: str


_SCORERS = {
    "masks": _Scorer(_score_masks, "mean_iou"),
    "volumes": _Scorer(_score_masks, "mean_dice"),
    "instances": _Scorer(_score_instances, "instance_score"),
    "boxes": _Scorer(_score_boxes, "f1"),
    "classes": _Scorer(_score_classes, "p_true"),
    "anomalies": _Scorer(_score_anomalies, "margin"),
}


def _describe_false_alarms(model: LoadedModel, dataset: Bunch, report: Report) -> str | None:
    """Describe how many images without any object have a prediction of any class."""
    table = report.per_image
    if model.task in ("classes", "anomalies") or is_multilabel(model.estimator):
        return None
    if model.task in ("boxes", "instances"):
        columns = ["boxes", "predicted"] if model.task == "boxes" else ["n_true", "n_predicted"]
        true_counts, predicted_counts = table[columns].to_numpy().T
        is_flagged = predicted_counts[true_counts == 0] > 0
    else:
        histogram = compute_label_histogram(dataset.target)
        counts = histogram.to_dense(histogram.values)
        if not counts.size:
            return None
        background_counts = counts[:, histogram.counts.argmax()]
        is_empty = (background_counts == counts.sum(axis=1)) & (background_counts > 0)
        # The scores of a volume omit the background, and are NaN if nothing else is predicted.
        has_errors = table["mean_dice"] < 1
        is_flagged = has_errors.to_numpy()[is_empty]
    if not len(is_flagged):
        return None
    return (
        f"{is_flagged.sum()} of the {len(is_flagged)} image(s) with only background are flagged, "
        f"a rate of {is_flagged.mean():.3f}"
    )


def _find_training_images(model: LoadedModel, dataset: Bunch) -> np.ndarray | None:
    """Return whether the model was trained on each image, or None if it does not store that."""
    if model.estimator.training_digests_ is None:
        return None
    preprocessor = get_predictor(model.estimator).preprocessor
    images = preprocessor.validate_images(dataset.data).source
    if preprocessor.space is not None:
        alignments = preprocessor.space.compute_alignments(images)
        images = align_volumes(images, alignments, preprocessor.resize_kernel)
    return np.isin(compute_image_digests(images), model.estimator.training_digests_)


def _describe_training_images(is_training_image: np.ndarray | None) -> str:
    if is_training_image is None:
        return "unknown, because the model file is of an older format that does not record them"
    count = is_training_image.sum()
    text = f"the model was trained on {count} of these {len(is_training_image)} image(s)"
    return f"{text}, so the scores may be too high for new images" if count else text


def _get_relative_names(dataset: Bunch) -> list[str]:
    """Return each image's path from the directory that holds them all."""
    paths = [Path(name) for name in dataset.filenames[: len(dataset.data)]]
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]


def _print_scores(report: Report) -> None:
    for name, value in report.summary.items():
        print(f"{name}: {_format_cell(value)}")
    table = report.per_class.filter(_PRINTED_SCORES)
    if "flagged" in report.per_class:
        table = report.per_class
    if "rates" in report:
        table[_PRINTED_RATES] = report.rates[_PRINTED_RATES].to_numpy()
    table = table.rename(index=make_printable).rename_axis(index=None, columns="class")
    print(table.to_string(float_format="{:.3f}".format, na_rep="-"))


def _encode_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _format_cell(value: object) -> object:
    """Format a float for display. The template escapes strings."""
    if not isinstance(value, float | np.floating):
        return value
    if np.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if value > 1 and value == round(value) else f"{value:.3f}"


def _draw_sample(model: LoadedModel, dataset: Bunch, index: int) -> str:
    X = dataset.data[index : index + 1]
    if model.task == "anomalies":
        (predicted,) = model.estimator.predict_anomaly_map(model.apply_steps(X))
    else:
        (predicted,) = model.pipeline.predict(X)
    return _encode_data_uri(draw_prediction(model, X.items[0], predicted, dataset.target[index]))


def _render_report(
    model: LoadedModel, dataset: Bunch, report: Report, title: str, properties: dict[str, str]
) -> str:
    names = _get_relative_names(dataset)
    ranking_column = _SCORERS[model.task].ranking_column
    per_image = report.per_image.set_axis(pd.Index(names, name="image"))
    order = per_image[ranking_column].reset_index(drop=True).sort_values(kind="stable").index
    worst = [
        {
            "name": names[index],
            "score": f"{ranking_column} {_format_cell(per_image[ranking_column].iloc[index])}",
            "data_uri": _draw_sample(model, dataset, index),
        }
        for index in order[:_WORST_IMAGE_COUNT]
    ]
    titles = {"per_class": "By class", "rates": "Rates", "per_threshold": "By IoU threshold"}
    confusion = None
    if "confusion" in report:
        confusion = _encode_data_uri(render_png(plot.plot_confusion(report.confusion)))
    environment = jinja2.Environment(autoescape=True, finalize=_format_cell)
    template = environment.from_string(files("sksegment._cli").joinpath("report.html").read_text())
    return template.render(
        title=title,
        properties=describe_model(model) | properties,
        summary=report.summary,
        tables={title: report[key] for key, title in titles.items() if key in report},
        confusion=confusion,
        worst=worst,
        per_image=per_image.iloc[order],
        version=sksegment.__version__,
    )


def _append_digest(page: bytes) -> bytes:
    """Append a last line from which a later command can detect whether `page` was edited."""
    return page + f"\n<!-- sha256 {hashlib.sha256(page).hexdigest()} -->".encode()


def _is_unmodified_report(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(len(_REPORT_PREFIX)) != _REPORT_PREFIX:
            return False
    content = path.read_bytes()
    return content == _append_digest(content.rpartition(b"\n")[0])


def run_command(options: Namespace) -> int:
    matplotlib.use("Agg")
    path = check_output_file(options, _is_unmodified_report)
    model = LoadedModel.from_options(options)
    detected = load_dataset(options.paths, LabelRequest.from_arguments(options, model.estimator))
    dataset = detected.dataset
    report = _SCORERS[model.task].compute_report(model, dataset)
    is_training_image = _find_training_images(model, dataset)
    if is_training_image is not None:
        report.per_image["training_image"] = np.where(is_training_image, "yes", "no")
    properties = {
        "Scored on": f"{len(dataset.data)} image(s), labelled by {detected.description}",
        "Training images": _describe_training_images(is_training_image),
    }
    if false_alarms := _describe_false_alarms(model, dataset, report):
        properties["False alarms"] = false_alarms
    page = _render_report(model, dataset, report, Path(options.model).name, properties)
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(_append_digest(page.encode(errors="replace")))
    _print_scores(report)
    for title, text in properties.items():
        print(make_printable(f"{title}: {text}."))
    print(make_printable(f"Wrote {path}."))
    return 0
