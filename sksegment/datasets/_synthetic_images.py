"""Synthetic images of geometric shapes."""

from typing import Any

import numpy as np
from scipy import ndimage
from sklearn.utils import check_random_state

from sksegment._io.sequence import to_object_array
from sksegment._targets.colors import get_display_colors
from sksegment._targets.image_instances import ImageInstances
from sksegment._utils.bunch import Bunch
from sksegment._utils.params import NON_NEGATIVE, POSITIVE_INT, SIZE, as_size, check_param
from sksegment._utils.types import Seed

_CLASS_NAMES = ["background", "disc", "square", "triangle"]
_DISC, _SQUARE, _TRIANGLE = 1, 2, 3
_CLASS_PROBABILITIES = [0.5, 0.3, 0.2]  # unequal, so that class weighting has an effect
_SINGLE_OBJECT_TARGETS = ("box", "labels")


def _draw_shape(
    label: int, u: np.ndarray, v: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return an object's mask and its texture in -1..1, at the object coordinates `u` and `v`."""
    if label == _DISC:
        return np.hypot(u, v) <= radius, np.zeros_like(u)
    if label == _SQUARE:
        return np.maximum(abs(u), abs(v)) <= 0.85 * radius, np.sin(1.1 * u)
    mask = (v <= 0.65 * radius) & (v >= np.sqrt(3) * abs(u) - 1.3 * radius)
    return mask, np.sign(np.sin(0.9 * u) * np.sin(0.9 * v))


def _draw_scene(
    size: tuple[int, int], labels: np.ndarray, rng: np.random.RandomState
) -> tuple[np.ndarray, ImageInstances]:
    """Return an image and its objects, excluding fully occluded ones."""
    y, x = np.ogrid[: size[0], : size[1]]
    frequencies = rng.normal(0, 4, (2, 3)) / max(size)
    background = rng.uniform(70, 185, 3)
    image = background + 20 * np.sin(x[..., None] * frequencies[0] + y[..., None] * frequencies[1])
    instance_ids = np.zeros(size, np.intp)
    for instance_id, label in enumerate(labels, 1):
        radius = max(1.0, rng.uniform(0.14, 0.24) * min(size))
        row, column = rng.uniform(0.2, 0.8, 2) * size - 0.5
        rotated = (x - column + 1j * (y - row)) * np.exp(2j * np.pi * rng.uniform())
        mask, texture = _draw_shape(label, rotated.real, rotated.imag, radius)
        # Each band differs from the background by at least 45, with headroom for the texture.
        color = (background - 45 + rng.uniform(45, 120, 3)) % 165 + 45
        image[mask] = color + 40 * texture[mask, None]
        instance_ids[mask] = instance_id
    return image, ImageInstances.from_image(instance_ids)


def _find_boxes(objects: ImageInstances) -> np.ndarray:
    corners = [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(objects.image)]
    return np.array(corners, np.float64).reshape(-1, 4)


def _make_target(target_type: str, objects: ImageInstances, labels: np.ndarray) -> Any:
    """Return the target of one image. `labels` has the class of each visible object."""
    if target_type == "masks":
        return np.append(0, labels).astype(np.uint8)[objects.image]
    if target_type == "instances":
        return objects.image
    if target_type == "boxes":
        return {"boxes": _find_boxes(objects), "labels": labels}
    if target_type == "box":
        return np.array([labels[0], *_find_boxes(objects)[0]], np.float64)
    return np.int64(labels[0])


def make_shapes(
    n_samples: int = 100,
    size: int | tuple[int, int] = 64,
    *,
    target: str = "masks",
    max_objects: int = 4,
    noise: float = 6.0,
    random_state: Seed = None,
    return_X_y: bool = True,
) -> Any:
    """Draw overlapping plain discs (1), striped squares (2) and chequered triangles (3).

    Discs are the most frequent and triangles the rarest. Colours are random and independent of
    the class.

    Parameters
    ----------
    n_samples : int, default=100
        The number of images.
    size : int or (height, width), default=64
        The image size.
    target : {"masks", "instances", "boxes", "box", "labels"}, default="masks"
        Masks with background 0; label images with one id per object; a dict of boxes for each
        image; or, with one object per image, an ``(n, 5)`` array of boxes or the objects' classes.
    max_objects : int, default=4
        The maximum number of objects per image, for "masks", "instances" and "boxes".
    noise : float, default=6.0
        The standard deviation of the pixel noise.
    random_state : int, RandomState or None, default=None
        Seeds the random generator.
    return_X_y : bool, default=True
        If False, return a Bunch that adds ``target_names`` and ``colors``. For "instances", it
        also has ``labels``: for each image, the class of each object.

    Returns
    -------
    X : uint8 ndarray of shape (n_samples, height, width, 3)
        The images.
    y : ndarray
        The target.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(5, size=(32, 48), random_state=0)
    >>> X.shape, Y.shape
    ((5, 32, 48, 3), (5, 32, 48))
    """
    check_param("n_samples", n_samples, POSITIVE_INT)
    check_param("size", size, SIZE)
    check_param("target", target, "masks", "instances", "boxes", *_SINGLE_OBJECT_TARGETS)
    check_param("max_objects", max_objects, POSITIVE_INT)
    check_param("noise", noise, NON_NEGATIVE)
    rng = check_random_state(random_state)
    size = as_size(size)
    X = np.empty((n_samples, *size, 3), np.uint8)
    targets = []
    visible_labels = []
    for image in X:
        n_objects = 1 if target in _SINGLE_OBJECT_TARGETS else rng.randint(1, max_objects + 1)
        labels = rng.choice([_DISC, _SQUARE, _TRIANGLE], n_objects, p=_CLASS_PROBABILITIES)
        scene, objects = _draw_scene(size, labels, rng)
        image[:] = (scene + rng.normal(0, noise, scene.shape)).clip(0, 255)
        visible_labels.append(labels[objects.instance_ids - 1])
        targets.append(_make_target(target, objects, visible_labels[-1]))
    y = to_object_array(targets) if target == "boxes" else np.stack(targets)
    if return_X_y:
        return X, y
    colors = get_display_colors(np.arange(4))
    bunch = Bunch(data=X, target=y, target_names=list(_CLASS_NAMES), colors=colors)
    if target == "instances":
        bunch.labels = to_object_array(visible_labels)
    return bunch
