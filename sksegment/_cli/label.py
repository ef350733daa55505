"""``sksegment label``."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

import sksegment
from sksegment._cli.console import make_printable, print_stderr, report_skipped_input
from sksegment._cli.paths import format_command
from sksegment._cli.prompt_sources import PromptSet, load_prompts
from sksegment._data.view import TransformedView
from sksegment._io.checks import check_images
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._output.errors import USER_ERRORS
from sksegment._output.inputs import get_input_path, resolve_root
from sksegment._output.model_labels import MISSING_TABLE_NAME, ModelLabelFormat
from sksegment._output.writer import ResultWriter
from sksegment._tasks.prompt.weights import find_weights_version
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import check_params
from sksegment.datasets._model_labels import ModelLabelRecord, has_records

#: These do not change the masks, so a run resumes with other values.
_EXECUTION_PARAMETERS = ("device", "verbose")


def _segment_image(
    segmenter: Any, image: LazySequence, prompts: dict[str, np.ndarray] | None
) -> np.ndarray:
    return segmenter.predict(list(image.items), None if prompts is None else [prompts])[0]


def _describe_model(segmenter: Any) -> str:
    params = segmenter.get_params()
    arguments = (f"{name}={params[name]!r}" for name in params if name not in _EXECUTION_PARAMETERS)
    return f"{type(segmenter).__name__}({', '.join(arguments)})"


def _print_prompts(prompt_set: PromptSet) -> None:
    description = prompt_set.description
    if prompt_set.prompts is not None:
        entries = prompt_set.prompts.values()
        description += f": {sum(len(entry.coordinates) for entry in entries)} object(s)"
        if classes := sorted({label for entry in entries for label in entry.labels or []}):
            description += f" of the classes {format_truncated_list(classes)}"
        if crowd_count := sum(len(entry.crowd_boxes) for entry in entries):
            description += f", and {crowd_count} crowd(s), which become unlabelled"
    print(
        make_printable(f"Found {len(prompt_set.images)} image(s), with {description}."), flush=True
    )


def _warn_missing_objects(label_paths: list[Path], directory: Path) -> None:
    names = [
        f"{path.relative_to(directory).as_posix()} id {instance_id}"
        for path in label_paths
        if has_records([path])
        for instance_id in ModelLabelRecord.read(path).missing_ids
    ]
    if names:
        print_stderr(
            f"warning: Found no mask for {len(names)} object(s), whose pixels are unlabelled: "
            f"{format_truncated_list(names)}. {directory / MISSING_TABLE_NAME} lists them."
        )


def run_command(options: Namespace) -> int:
    prompt_set = load_prompts(options)
    segmenter = sksegment.PromptSegmenter(verbose=False).set_params(**dict(options.param))
    check_params(segmenter)
    _print_prompts(prompt_set)
    weights_version = find_weights_version(segmenter.pretrained)
    directory = Path(options.output).expanduser()
    root = resolve_root(None, prompt_set.image_source, prompt_set.images)
    failed_names: list[str] = []
    report_error = partial(report_skipped_input, failed_names)

    sequences = []  # one for each file, since the images need not have the same bands
    for item in prompt_set.images:
        try:
            sequences.append(check_images([item]))
        except USER_ERRORS as error:
            report_error(get_input_path(item).relative_to(root).as_posix(), error)
    if sequences:
        items = to_object_array(item for images in sequences for item in images.items)
        model = _describe_model(segmenter)
        writer = ResultWriter(
            ModelLabelFormat(partial(_segment_image, segmenter), model, prompt_set.prompts),
            directory,
            model_digest=joblib.hash((model, weights_version)),
            overwrite=options.overwrite,
            accept_finished=True,
            on_error=report_error,
        )
        label_paths = writer.write(TransformedView(LazySequence(items, ImageReader())), root)
        if writer.resumed_count:
            print_stderr(f"Resumed: {writer.resumed_count} image(s) were already done.")
        _warn_missing_objects(label_paths, directory)
    image_count = len(prompt_set.images)
    done_count = image_count - len(failed_names)
    counts = f"{done_count} of {image_count}"
    print(make_printable(f"Model-labelled masks for {counts} image(s) are in {options.output}."))
    if done_count:
        print(make_printable(f"Check them, and then run: {format_command(root, directory)}"))
    return 1 if failed_names else 0
