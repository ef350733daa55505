"""The argument parser of every command."""

import argparse
import ast

import sksegment

TASKS = ("masks", "strokes", "instances", "boxes", "classes", "scene", "volumes", "anomalies")

_EXAMPLES = """\
examples:
  sksegment train dataset -o model.safetensors
  sksegment train images masks -o model.safetensors --max-time 120
  sksegment label images boxes.json -o masks
  sksegment predict model.safetensors new_images -o predicted --overlays
  sksegment evaluate model.safetensors test_images test_masks -o report.html
  sksegment export model.safetensors -o model.onnx
"""


def _parse_parameter(text: str) -> tuple[str, object]:
    """Parse NAME=VALUE. A value that is not a Python literal is a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in max_epochs=20; got {text!r}")
    name = name.replace("-", "_")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, {"true": True, "false": False, "none": None}.get(value, value)


def _parse_label_value(text: str) -> int | str | None:
    keywords = {"auto": "auto", "none": None}
    try:
        return keywords[text.lower()] if text.lower() in keywords else int(text)
    except ValueError:
        message = f"expected an integer, auto or none; got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="DATASET, the root directory of a data set or a YOLO data.yaml; or IMAGES and then "
        "LABELS, each as a directory, a file or a pattern",
    )
    parser.add_argument("--task", choices=TASKS, help="what the labels are used as")
    parser.add_argument("--field", help="the attribute that holds the class of each polygon")
    parser.add_argument("--layer", help="the layer to read, in a vector file that has several")
    for name, description in [
        (
            "--background",
            "the label of a scene's pixels outside all shapes or without data, or none",
        ),
        ("--ignore-index", "the mask value that means unlabelled, or none"),
    ]:
        parser.add_argument(
            name, type=_parse_label_value, default="auto", metavar="N", help=description
        )
    _add_file_arguments(parser)
    parser.add_argument("--merge", action="store_true", help="composite the masks of each image")
    parser.add_argument(
        "--multilabel",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="whether classes may overlap; by default, if the labels would otherwise lose a class",
    )
    parser.add_argument(
        "--absent-classes",
        choices=["empty", "missing"],
        help="in multilabel data, whether a class without a file does not occur or is unlabelled",
    )
    parser.add_argument("--annotator", help="the id or email address of a Label Studio user")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="the split of DATASET to read, such as train, val or test")
    parser.add_argument(
        "--pair-by",
        default="auto",
        metavar="RULE",
        help="how images are paired with labels: auto, name, index, directory, order, or a "
        "regular expression whose groups are equal in the paths of a pair",
    )
    parser.add_argument(
        "--keypoints",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="whether long YOLO rows are boxes with keypoints, and not polygons",
    )


def _add_output_arguments(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("-o", "--output", required=True, metavar=metavar, help=description)
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    _add_parameter_argument(parser)


def _add_parameter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p",
        "--param",
        type=_parse_parameter,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any parameter of the estimator; may be repeated",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sksegment",
        description="Train a model on labelled images, and use it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=sksegment.__version__)
    parser.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(
        name: str, description: str, takes_model: bool = True
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description)
        if takes_model:
            command.add_argument("model", metavar="MODEL", help="a safetensors or ONNX model file")
        return command

    train = add_command(
        "train", "choose an estimator for the labels, and fit it", takes_model=False
    )
    _add_data_arguments(train)
    _add_output_arguments(train, "MODEL", "the model file to write, such as model.safetensors")
    train.add_argument("--estimator", metavar="NAME", help="another estimator for that task")
    train.add_argument(
        "--max-time", type=float, metavar="SECONDS", help="the time limit of each fit"
    )
    train.add_argument("--cv", type=int, metavar="FOLDS", help="cross-validate before the fit")

    label = add_command(
        "label", "turn boxes, points or bare images into instance masks", takes_model=False
    )
    label.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="IMAGES; IMAGES and then their boxes, tables of points or label images of dots; or "
        "DATASET, the root directory of a data set of boxes or a YOLO data.yaml",
    )
    label.add_argument(
        "--prompts",
        choices=["auto", "boxes", "points", "dots", "none"],
        default="auto",
        help="what the last PATH holds; with none, every object is labelled",
    )
    _add_file_arguments(label)
    _add_output_arguments(label, "DIRECTORY", "the output directory")

    predict = add_command("predict", "write results for new images; run it again to resume")
    predict.add_argument(
        "paths", nargs="+", metavar="INPUT", help="a directory, a pattern or files"
    )
    _add_output_arguments(predict, "DIRECTORY", "the output directory")
    predict.add_argument(
        "--probabilities",
        action="store_true",
        help="also write class probabilities or anomaly maps",
    )
    predict.add_argument(
        "--outlines", choices=["imagej", "qupath"], help="also write instances as editable outlines"
    )
    predict.add_argument("--overlays", action="store_true", help="draw each result on its image")

    evaluate = add_command("evaluate", "score a model on labelled images, in one HTML page")
    _add_data_arguments(evaluate)
    _add_output_arguments(evaluate, "REPORT", "the page to write, such as report.html")

    export = add_command(
        "export", "write a model as an ONNX file, which predicts without torch", takes_model=False
    )
    export.add_argument("model", metavar="MODEL", help="a safetensors model file")
    _add_output_arguments(export, "ONNX", "the file to write, such as model.onnx")

    annotate = add_command(
        "annotate", "label images in napari, and train a model on them", takes_model=False
    )
    annotate.add_argument(
        "paths", nargs="+", metavar="IMAGES", help="a directory, a pattern or files"
    )
    annotate.add_argument(
        "-o", "--output", metavar="DIRECTORY", help="by default, IMAGES_annotations"
    )
    annotate.add_argument(
        "--task",
        choices=["auto", "instances", "masks"],
        default="auto",
        help="separate objects or classes; by default, as in the saved labels, or instances",
    )
    _add_parameter_argument(annotate)

    add_command("info", "show what a model file expects and predicts")

    check = add_command(
        "check", "test that training and prediction work on this machine", takes_model=False
    )
    check.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    return parser
