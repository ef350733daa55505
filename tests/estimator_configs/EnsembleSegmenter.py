from helpers import TINY_ENCODER

from sksegment import UNetSegmenter

PARAMS = {"estimator": UNetSegmenter(**TINY_ENCODER), "cv": 2}
