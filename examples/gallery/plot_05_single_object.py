"""
A single-object detector
========================

This example reproduces a course exercise: one backbone with a classification
head and a box regression head. Set the environment variable ``OBJECTS`` to a
directory that contains ``images.npy`` and ``labels.npy`` to use the exercise's
data and training settings. Otherwise, the data are synthetic shapes.
"""

import os

import matplotlib.pyplot as plt
import numpy as np
from sksegment import BoxDetector
from sksegment.datasets import convert_boxes, make_shapes
from sksegment.metrics import evaluate_detection
from sksegment.plot import plot_boxes

# %%
# Each label is a row of ``class, x, y, h, w``, as fractions of the image size.
if directory := os.environ.get("OBJECTS"):
    X = np.load(f"{directory}/images.npy")
    rows = np.load(f"{directory}/labels.npy")
else:
    X, boxes = make_shapes(200, (48, 64), target="box", random_state=0)
    rows = convert_boxes(
        boxes, target="xyhw", image_size=(48, 64), normalize=True
    )

# %%
# The detector expects corner coordinates in pixels.
y = convert_boxes(rows, "xyhw", image_size=X.shape[1:3])

# %%
# The exercise minimizes the sum of the cross-entropy and the mean squared
# error of the box, with Adam for 100 epochs and no augmentation. The defaults
# use augmentation and a higher box loss weight, and need far fewer epochs.
model = BoxDetector(network="regression", box_loss="mse", random_state=0)
if directory:
    model.set_params(
        box_weight=1,
        optimizer="adam",
        schedule="constant",
        max_epochs=100,
        augment=False,
        class_weight=None,
    )
else:
    model.set_params(max_epochs=15, image_size=64)
model.fit(X[40:], y[40:])

# %%
# ``box_iou`` is the IoU with the ground-truth box, or 0 if the predicted class
# is wrong.
predictions = model.predict(X[:40])
print(evaluate_detection(y[:40], predictions))

# %%
# Ground-truth boxes are solid, and predicted boxes are dashed.
_, axes = plt.subplots(1, 4, figsize=(10, 2.2), layout="constrained")
for ax, image, true_box, predicted_box in zip(axes, X, y, predictions):
    plot_boxes(image, true_box, predicted_box, ax=ax)
