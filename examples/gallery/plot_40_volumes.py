"""
Segmenting volumes
==================

:class:`~sksegment.VolumeSegmenter` segments MRI, CT and microscopy stacks,
given as a list of 3-D arrays or file paths. The volumes in this example are
synthetic. Each has a bright ball, a dark rod, noise and its own intensity
range.
"""

import numpy as np
from sksegment import VolumeSegmenter
from sksegment.datasets import make_volumes
from sksegment.metrics import dice_score, surface_distance
from sksegment.plot import plot_volume

X, Y = make_volumes(12, size=24, random_state=0)
X_test, Y_test = make_volumes(4, size=(28, 32, 40), random_state=1)

# %%
# Labels can be sparse. Keep the labels of every fourth slice, and mark the
# other slices as unlabelled with -1.

is_labelled = (np.arange(24) % 4 == 1)[:, None, None]
Y_sparse = [np.where(is_labelled, labels.astype(int), -1) for labels in Y]
model = VolumeSegmenter(max_epochs=20, batch_size=2, random_state=0)
model.fit(X, Y_sparse)

# %%
# Scores are computed per volume and then averaged. They exclude the
# background.

predicted = model.predict(X_test)
distance = surface_distance(Y_test, predicted, metric="mean")
print("Dice:", dice_score(Y_test, predicted, average=None).round(3))
print(f"Mean surface distance: {distance:.2f} voxels")

# %%
# Plot three orthogonal slices, with the ground truth above the prediction.

names = ["background", "ball", "rod"]
plot_volume(X_test[0], Y_test[0], predicted[0], target_names=names)
