"""
Training from scribble annotations
==================================

``FeatureSegmenter`` can be trained on a few strokes per class. This script
generates the strokes on scikit-image's coffee photograph. In practice, draw
them in napari, QuPath or an image editor.
"""

import numpy as np
from skimage import data, draw, morphology
from sksegment import FeatureSegmenter
from sksegment.plot import plot_segmentation

image = data.coffee()
names = ["table", "porcelain", "coffee", "spoon"]
strokes = np.full(image.shape[:2], -1)


def draw_stroke(name, start, end):
    """Draw a line between two (row, column) points."""
    line = np.zeros(strokes.shape, bool)
    line[draw.line(*start, *end)] = True
    strokes[morphology.dilation(line, morphology.disk(2))] = names.index(name)


draw_stroke("table", (20, 30), (120, 50))
draw_stroke("table", (60, 540), (330, 560))
draw_stroke("porcelain", (220, 100), (330, 170))
draw_stroke("porcelain", (50, 240), (50, 330))
draw_stroke("coffee", (118, 290), (165, 280))
draw_stroke("spoon", (265, 360), (305, 355))

# %%
# Unlabelled pixels have the value -1. Most of the time of the first fit is
# spent in the encoder.

model = FeatureSegmenter(random_state=0).fit([image], [strokes])
mask = model.predict([image])[0]
plot_segmentation(image, strokes, mask, target_names=names)

# %%
# Add strokes where the prediction is wrong. The features of the image are
# cached, so this fit takes a fraction of a second.

draw_stroke("porcelain", (215, 235), (260, 275))
draw_stroke("porcelain", (170, 440), (260, 455))
draw_stroke("porcelain", (80, 182), (135, 183))
draw_stroke("porcelain", (22, 260), (22, 320))
draw_stroke("porcelain", (255, 88), (320, 127))
draw_stroke("table", (10, 110), (75, 10))
draw_stroke("table", (330, 100), (390, 160))
draw_stroke("spoon", (78, 415), (100, 412))
mask = model.fit([image], [strokes]).predict([image])[0]
plot_segmentation(image, strokes, mask, target_names=names)
