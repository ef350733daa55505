"""``sksegment predict``."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from sksegment._cli.console import make_printable, print_stderr, report_skipped_input
from sksegment._cli.models import LoadedModel
from sksegment._cli.paths import is_georeferenced, unwrap_single_path
from sksegment._io.files import read_header
from sksegment._io.scenes import open_scene
from sksegment._output.errors import USER_ERRORS
from sksegment._output.inputs import find_inputs, get_input_path, resolve_root
from sksegment._output.writer import ResultWriter
from sksegment._prediction.base import compute_model_digest, get_predictor
from sksegment._utils.paths import is_path


def _are_scene_bands(model: LoadedModel, items: list[Any]) -> bool:
    """Return whether `items` are single-band files of one scene, for a model of unnamed bands."""
    estimator = model.estimator
    if model.takes_volumes or estimator.n_bands_in_ == 1 or estimator.band_names_:
        return False
    if not all(map(is_path, items)):
        return False
    try:
        return all(is_georeferenced(Path(path)) and read_header(path).bands == 1 for path in items)
    except USER_ERRORS:  # an invalid file is reported later
        return False


def _stack_scene_bands(paths: list[Path], n_bands: int) -> list[Any]:
    if len(paths) != n_bands:
        raise ValueError(
            f"The model takes {n_bands} bands, but there are {len(paths)} files of one band. Name "
            "the bands' files with a pattern, such as 'scene/B*.tif'."
        )
    return [open_scene(paths)]


def _create_overlay_options(model: LoadedModel) -> dict[str, Any]:
    """Return the writer's drawing functions. Their imports take longer than a first prediction."""
    import matplotlib

    from sksegment._cli.figures import draw_frame, draw_prediction

    matplotlib.use("Agg")
    return {
        "draw_overlay": partial(draw_prediction, model),
        "draw_frame": partial(draw_frame, model),
    }


def run_command(options: Namespace) -> int:
    model = LoadedModel.from_options(options)
    predictor = get_predictor(model.estimator)
    source = unwrap_single_path(options.paths)
    estimator = model.estimator
    spatial_axes = predictor.preprocessor.policy.spatial_axes
    items = find_inputs(source, spatial_axes, estimator.n_bands_in_, estimator.band_names_)
    if _are_scene_bands(model, items):
        items = _stack_scene_bands(list(map(Path, items)), model.estimator.n_bands_in_)
    root = resolve_root(None, source, items)
    failed_names: list[str] = []
    report_error = partial(report_skipped_input, failed_names)

    def is_valid(item: object) -> bool:
        try:
            predictor.preprocessor.validate_images([item])
        except USER_ERRORS as error:
            report_error(get_input_path(item).relative_to(root).as_posix(), error)
            return False
        return True

    if valid_items := list(filter(is_valid, items)):
        view = predictor.preprocessor.validate_images(model.apply_steps(valid_items))
        has_overlays = options.overlays and model.task != "classes"
        writer = ResultWriter(
            predictor,
            options.output,
            model_digest=compute_model_digest(model.estimator, view.transforms),
            proba=options.probabilities,
            outlines=options.outlines,
            overwrite=options.overwrite,
            accept_finished=True,
            on_error=report_error,
            **(_create_overlay_options(model) if has_overlays else {}),
        )
        writer.write(view, root)
        if writer.resumed_count:
            print_stderr(f"Resumed: {writer.resumed_count} image(s) were already done.")
    counts = f"{len(items) - len(failed_names)} of {len(items)}"
    print(make_printable(f"Results for {counts} image(s) are in {options.output}."))
    return 1 if failed_names else 0
