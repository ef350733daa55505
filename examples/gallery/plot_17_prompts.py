"""
Segmenting from boxes and points
================================

:class:`~sksegment.PromptSegmenter` segments objects with SAM 2.1 from a box or
from points, without training. It needs the ``prompt`` extra, and downloads its
weights on first use. See :doc:`/prompts`.

The photograph of the astronaut Eileen Collins (NASA, public domain) is from
scikit-image.
"""

import numpy as np
from skimage import data
from sksegment import PromptSegmenter
from sksegment.plot import plot_instances

image = data.astronaut()
segmenter = PromptSegmenter()

# %%
# Each box is ``x1, y1, x2, y2`` in pixels, and selects one object. The result
# is a label image with one instance id per prompt.
prompts = {
    "boxes": [[278, 342, 505, 512], [355, 0, 470, 290], [20, 15, 365, 512]],
    "labels": ["helmet", "shuttle", "person"],
}
(instances,) = segmenter.predict([image], [prompts])
plot_instances(image, y_pred=instances)

# %%
# A point is ``x, y``. A single point can be ambiguous, so each object here has
# several. The image embedding is cached, so a call with new prompts runs only
# the mask decoder.
points = [
    [[420, 410], [340, 470]],
    [[425, 50], [395, 160], [445, 215]],
    [[30, 60], [45, 180]],
]
(instances,) = segmenter.predict([image], [{"points": points}])
axes = plot_instances(image, y_pred=instances)
axes[-1].scatter(*np.vstack(points).T, color="white", edgecolor="black")

# %%
# ``measure`` accepts the same prompts, and returns one row per object.
table = segmenter.measure([image], [prompts])
print(table[["id", "class", "score", "area"]].round(2))
