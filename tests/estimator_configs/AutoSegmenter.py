from helpers import TINY_ENCODER

PARAMS = TINY_ENCODER
