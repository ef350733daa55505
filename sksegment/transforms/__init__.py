"""Transforms that apply jointly to images and their targets in a scikit-learn Pipeline."""

from sksegment._utils.imports import explain_missing_packages

with explain_missing_packages(__name__):
    from sksegment.transforms._apply import apply
    from sksegment.transforms._color import ColorJitter
    from sksegment.transforms._functions import MapImages, MapPairs
    from sksegment.transforms._geometry import (
        CenterCrop,
        RandomAffine,
        RandomCrop,
        RandomFlip,
        Resize,
    )
    from sksegment.transforms._intensity import EqualizeHistogram, RescaleIntensity

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "EqualizeHistogram",
    "MapImages",
    "MapPairs",
    "RandomAffine",
    "RandomCrop",
    "RandomFlip",
    "RescaleIntensity",
    "Resize",
    "apply",
]
