"""
Comparing detectors
===================

This example trains five detectors for a few seconds each on a small synthetic
data set. The default :class:`~sksegment.BoxDetector` is recommended for most
tasks: it trains quickly, detects small and crowded objects, and can be
exported to ONNX.
"""

import time

import matplotlib.pyplot as plt
import pandas as pd
from sksegment import BoxDetector, ProposalDetector
from sksegment.datasets import make_shapes
from sksegment.metrics import evaluate_detection
from sksegment.plot import plot_boxes

data = make_shapes(
    36, 64, target="boxes", max_objects=2, random_state=0, return_X_y=False
)
X, y = data.data[16:], data.target[16:]
X_val, y_val = data.data[10:16], data.target[10:16]
X_test, y_test = data.data[:10], data.target[:10]

# %%
# ``faster_rcnn`` and ``ssd`` are torchvision's networks with the same encoder,
# for comparison with published results. R-CNN uses a frozen encoder, and is
# suitable for objects that cover much of the image. HOG needs no pretrained
# weights, and is suitable for objects with a fixed shape and pose.
detectors = {
    "dense (default)": BoxDetector(max_epochs=5),
    "Faster R-CNN": BoxDetector(network="faster_rcnn", max_epochs=5),
    "SSD": BoxDetector(network="ssd", max_epochs=5),
    "R-CNN": ProposalDetector(image_size=96, max_epochs=1),
    "HOG and SVM": ProposalDetector("sliding_window", "hog", image_size=96),
}

# %%
# All detectors use the same target format and metrics. These short fits do not
# indicate their final accuracy; see :doc:`/benchmarks` for results on real
# data.
rows = {}
for name, model in detectors.items():
    start = time.perf_counter()
    model.set_params(random_state=0).fit(X, y, X_val=X_val, y_val=y_val)
    fit_time = time.perf_counter() - start
    count_metrics = evaluate_detection(y_test, model.predict(X_test)).summary[
        ["f1", "count_error"]
    ]
    rows[name] = {
        "ap": model.score(X_test, y_test),
        **count_metrics,
        "seconds to fit": fit_time,
    }
print(pd.DataFrame(rows).T.round(2))

# %%
# Each detector returns the boxes that score above its fitted threshold. A
# sixth option, ``network="regression"``, predicts exactly one box per image;
# see :ref:`sphx_glr_gallery_plot_05_single_object.py`.
_, axes = plt.subplots(
    2, len(detectors), figsize=(11, 4.6), layout="constrained"
)
for column, (name, model) in zip(axes.T, detectors.items()):
    for ax, image, predicted in zip(column, X_test, model.predict(X_test[:2])):
        plot_boxes(
            image, y_pred=predicted, target_names=data.target_names, ax=ax
        )
    column[0].set_title(name)
