"""Synthetic volumes of a sphere and a cylinder, or of touching balls."""

import numpy as np
from sklearn.utils import check_random_state

from sksegment._utils.params import (
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_INT,
    Constraint,
    check_param,
    is_sequence_of,
)
from sksegment._utils.types import Seed, Size

_VOLUME_SIZE = Constraint(
    "(depth, height, width)", lambda value: is_sequence_of(value, POSITIVE_INT, 3)
)
_SPACING = Constraint("three numbers above 0", lambda value: is_sequence_of(value, POSITIVE, 3))
#: The intensity of the background, the sphere and the cylinder.
_INTENSITIES = np.array([100, 170, 40], np.float32)
#: The default number of balls is in this range, so that the largest id differs between volumes.
_BALL_COUNT_RANGE = (8, 16)
#: The fraction of the volume that the balls fill. It is far below that of a random packing.
_BALL_FRACTION = 0.15
#: In mean radii. Neighbours are closer than the sum of the two smallest radii, so they touch.
_BALL_DISTANCE = 1.7
_BALL_RADIUS_RANGE = (0.9, 1.1)
#: The intensity at the centre and at the surface of a ball.
_BALL_INTENSITIES = (200, 160)


def _draw_labels(points: np.ndarray, extent: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Return the labels at (..., 3) `points` in a box with the side lengths `extent`."""
    scale = extent.prod() ** (1 / 3)
    labels = np.zeros(points.shape[:-1], np.uint8)

    center_offsets = points - rng.uniform(0.25, 0.75, 3) * extent
    radius = rng.uniform(0.2, 0.28) * scale
    labels[np.linalg.norm(center_offsets, axis=-1) < radius] = 1

    center_offsets = points - rng.uniform(0.25, 0.75, 3) * extent
    direction = rng.normal(size=3)
    axis_offsets = np.cross(center_offsets, direction / np.linalg.norm(direction))
    radius = rng.uniform(0.09, 0.13) * scale
    labels[np.linalg.norm(axis_offsets, axis=-1) < radius] = 2
    return labels


def _draw_balls(
    shape: np.ndarray, spacing: np.ndarray, count: int | None, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intensities and ids of a cluster of balls, each of which touches another."""
    from scipy.stats.qmc import PoissonDisk

    extent = shape * spacing
    ball_volume = _BALL_FRACTION * extent.prod() / (count or np.mean(_BALL_COUNT_RANGE))
    mean_radius = (3 * ball_volume / (4 * np.pi)) ** (1 / 3)
    margin = np.minimum(mean_radius / 2, extent / 4)
    sampler = PoissonDisk(
        3,
        radius=_BALL_DISTANCE,
        hypersphere="surface",
        l_bounds=np.zeros(3),
        u_bounds=(extent - 2 * margin) / mean_radius,
        rng=rng.randint(2**31 - 1),
    )
    count = count or rng.randint(_BALL_COUNT_RANGE[0], _BALL_COUNT_RANGE[1] + 1)
    centres = margin + mean_radius * sampler.random(count)
    ids = np.zeros(shape, np.int32)
    # The squared distance to the nearest centre, in radii of that ball.
    distances = np.ones(shape, np.float32)
    for instance_id, centre in enumerate(rng.permutation(centres), 1):
        radius = mean_radius * rng.uniform(*_BALL_RADIUS_RANGE)
        starts = np.floor((centre - radius) / spacing).astype(int).clip(0)
        stops = np.ceil((centre + radius) / spacing).astype(int).clip(max=shape)
        window = tuple(map(slice, starts, stops))
        points = (np.moveaxis(np.mgrid[window], 0, -1) + 0.5) * spacing
        ball_distances = np.square((points - centre) / radius).sum(axis=-1)
        ids[window][ball_distances < distances[window]] = instance_id
        distances[window] = np.minimum(distances[window], ball_distances)
    centre_intensity, surface_intensity = _BALL_INTENSITIES
    intensities = centre_intensity + (surface_intensity - centre_intensity) * distances
    return np.where(ids > 0, intensities, _INTENSITIES[0]), ids


def make_volumes(
    n_samples: int = 20,
    size: int | Size = 32,
    *,
    target: str = "masks",
    n_objects: int | None = None,
    spacing: tuple[float, float, float] = (1.0, 1.0, 1.0),
    noise: float = 20.0,
    random_state: Seed = None,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Draw noisy volumes, each with a bright sphere (1) and a dark cylinder (2), or with balls.

    As in MRI, each volume has its own intensity scale.

    Parameters
    ----------
    n_samples : int, default=20
        The number of volumes.
    size : int or (depth, height, width), default=32
        The volume size.
    target : {"masks", "instances"}, default="masks"
        "instances" draws a cluster of bright, touching balls, each with its own id.
    n_objects : int, default=None
        The number of balls in each volume; by default, from 8 to 16. They fill about 15% of it,
        so more balls are smaller. A very thin volume may hold fewer.
    spacing : three floats, default=(1, 1, 1)
        The length of a voxel along each axis. With one seed, volumes of the same physical extent
        show the same objects.
    noise : float, default=20.0
        The standard deviation of the noise. The objects differ from the background by 60 or more.
    random_state : int, RandomState or None, default=None
        Seeds the random generator.

    Returns
    -------
    X : list of float32 ndarray of shape (depth, height, width)
        The volumes.
    y : list of ndarray of shape (depth, height, width)
        Their uint8 labels or int32 instance ids, with background 0.

    Examples
    --------
    >>> from sksegment.datasets import make_volumes
    >>> X, Y = make_volumes(3, size=(8, 16, 24), random_state=0)
    >>> len(X), X[0].shape, int(Y[0].max())
    (3, (8, 16, 24), 2)
    """
    check_param("n_samples", n_samples, POSITIVE_INT)
    check_param("size", size, POSITIVE_INT, _VOLUME_SIZE)
    check_param("target", target, "masks", "instances")
    check_param("n_objects", n_objects, POSITIVE_INT, None)
    if target == "masks" and n_objects is not None:
        raise ValueError(f'n_objects={n_objects} requires target="instances".')
    check_param("spacing", spacing, _SPACING)
    check_param("noise", noise, NON_NEGATIVE)
    rng = check_random_state(random_state)
    shape = np.broadcast_to(size, 3)
    if target == "instances":
        samples = [_draw_balls(shape, np.array(spacing), n_objects, rng) for _ in range(n_samples)]
    else:
        points = (np.moveaxis(np.indices(shape.tolist()), 0, -1) + 0.5) * spacing
        masks = [_draw_labels(points, shape * spacing, rng) for _ in range(n_samples)]
        samples = [(_INTENSITIES[mask], mask) for mask in masks]
    gains = np.exp(rng.uniform(-1, 1, n_samples))
    volumes = [
        (gain * (intensities + rng.normal(0, noise, intensities.shape))).astype(np.float32)
        for gain, (intensities, _) in zip(gains, samples)
    ]
    return volumes, [labels for _, labels in samples]
