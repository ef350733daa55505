"""
Anomaly detection
=================

:class:`~sksegment.AnomalySegmenter` detects and outlines defects after
training only on defect-free images. See :doc:`/anomalies`.

The images are crops of a photograph of gravel (CC0Textures, CC0), from
scikit-image. This script inserts the defects.
"""

import matplotlib.pyplot as plt
from skimage import data, draw, util
from sksegment import AnomalySegmenter
from sksegment.plot import plot_anomaly_map

crops = util.view_as_blocks(data.gravel()[:504, :504], (84, 84))
crops = crops.reshape(-1, 84, 84)
X_train, X_test = crops[:32], crops[32:].copy()

# %%
# ``fit`` needs no labels. It sets ``threshold_`` so that the expected fraction
# of defect-free images that are flagged is ``false_alarm_rate``.
model = AnomalySegmenter(false_alarm_rate=0.05, image_size=224, random_state=0)
model.fit(X_train)

# %%
# Add a wire, a stain and a coin to three of the four test images.
# The predicted mask is empty unless the image is anomalous.
rows, columns = draw.bezier_curve(12, 10, 20, 60, 70, 66, weight=1)
X_test[1, rows, columns] = X_test[1, rows + 1, columns] = 255
X_test[2][draw.ellipse(50, 34, 10, 16, rotation=0.5)] = 30
rows, columns = draw.disk((0, 0), 18)
X_test[3, rows + 32, columns + 52] = data.coins()[rows + 124, columns + 45]
print(model.predict(X_test).any(axis=(1, 2)))

# %%
# The anomaly map is the feature distance from the nearest training patch. The
# outline marks the pixels above the threshold.
anomaly_maps = model.predict_anomaly_map(X_test)
_, axes = plt.subplots(2, 4, figsize=(11, 5.4), layout="constrained")
for image, anomaly_map, column in zip(X_test, anomaly_maps, axes.T):
    plot_anomaly_map(image, anomaly_map, threshold=model.threshold_, ax=column)
