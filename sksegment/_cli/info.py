"""``sksegment info``."""

from argparse import Namespace
from typing import Any

from sksegment._cli.console import make_printable
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.models import LoadedModel
from sksegment._targets.schema import get_schema

_PREDICTION_DESCRIPTIONS = {
    "masks": "a class for every pixel",
    "volumes": "a class for every voxel",
    "instances": "the outline of each object",
    "boxes": "a box around each object",
    "classes": "a class for each image",
    "anomalies": "the pixels that are unlike those of its good images",
}


def _describe_choice(estimator: Any) -> str:
    if not hasattr(estimator, "estimator_"):  # an ONNX file has no estimator
        return f'method="{estimator.method_}", because {estimator.reason_}'
    from sksegment._tasks.automatic.estimator import describe_choice

    return describe_choice(estimator)


def describe_model(model: LoadedModel) -> dict[str, str]:
    """Return what `model` expects and predicts, and how it was trained."""
    estimator = model.estimator
    input_type = "volumes" if model.takes_volumes else "images"
    expects = f"{input_type} of {estimator.n_bands_in_} band(s)"
    if getattr(estimator, "intensity_step_", None) is not None:
        expects += ", of any range: each is scaled separately"
    elif scaling := getattr(estimator, "scaling_", None):
        expects += f", like those of training: {scaling.dtype}, up to {scaling.brightest:g}"
    properties = {
        "Model": repr(model.pipeline),
        "Expects": expects,
        "Predicts": _PREDICTION_DESCRIPTIONS[model.task],
    }
    if hasattr(estimator, "reason_"):
        properties["Choice"] = _describe_choice(estimator)
    if band_names := getattr(estimator, "band_names_", None):
        properties["Bands"] = ", ".join(map(str, band_names))
    if label_options := LabelOptions.from_estimator(estimator).format_arguments():
        properties["Labels"] = label_options
    history = getattr(estimator, "history_", None)
    if history is not None and len(history):
        last_epoch = history.iloc[-1]
        properties["Trained"] = f"{last_epoch['epoch']:g} epoch(s) in {last_epoch['seconds']:.0f} s"
    if (scores := getattr(estimator, "cv_scores_", None)) is not None:
        formatted = ", ".join(f"{score:.3f}" for score in scores)
        properties["Folds"] = f"{len(scores)}, with the out-of-fold scores {formatted}"
    return properties


def _describe_classes(model: LoadedModel) -> list[str]:
    labels = model.estimator.classes_.tolist()
    schema = get_schema(model.estimator)
    if schema is None:
        return list(map(str, labels))
    return [
        f"{int(label)}: {schema.get_name(label)}, shown as #{bytes(schema.get_color(label)).hex()}"
        for label in labels
    ]


def run_command(options: Namespace) -> int:
    model = LoadedModel.from_options(options)
    for title, text in describe_model(model).items():
        print(f"{title + ':':10}{make_printable(text)}")
    for index, text in enumerate(_describe_classes(model)):
        print(f"{'' if index else 'Classes:':10}{make_printable(text)}")
    return 0
