"""
Detecting and counting objects
==============================

By default, :class:`~sksegment.BoxDetector` accepts any number of boxes per
image, and images of any size.
"""

import numpy as np
from sksegment import BoxDetector
from sksegment.datasets import make_shapes
from sksegment.metrics import evaluate_detection
from sksegment.plot import plot_boxes

data = make_shapes(104, 64, target="boxes", random_state=0, return_X_y=False)
X, y, names = data.data, data.target, data.target_names
model = BoxDetector(max_epochs=8, random_state=0).fit(X[24:], y[24:])

# %%
# ``fit`` selects the score threshold at which the number of predicted boxes
# equals the number of annotated objects. ``count_error`` is (predicted - true)
# / true.
predictions = model.predict(X[:24])
print(evaluate_detection(y[:24], predictions, target_names=names))
plot_boxes(X[0], y[0], predictions[0], target_names=names)

# %%
# Combine the 24 test images into one large image. The detector infers that the
# object size in pixels is unchanged, and does not downscale the image.
# ``scale="objects"`` sets this explicitly.
mosaic = np.vstack([np.hstack(X[row : row + 6]) for row in range(0, 24, 6)])
plot_boxes(mosaic, y_pred=model.predict([mosaic])[0], target_names=names)
