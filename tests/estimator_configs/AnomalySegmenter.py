import numpy as np

from sksegment.datasets import make_shapes

PARAMS = {"encoder": "test_vit", "pretrained": False, "false_alarm_rate": 0.4}


def make_data(count, size):
    """The last image is anomalous, if two good ones remain."""
    return make_shapes(count, size, random_state=0)[0], np.arange(count) == max(2, count - 1)
