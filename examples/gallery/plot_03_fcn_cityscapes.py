"""
An encoder-decoder network on Cityscapes
========================================

This example reproduces a course exercise: a VGG-16 encoder with output stride
8 and three upsampling stages, trained on the 34 raw label ids of Cityscapes.
Set the environment variable ``CITYSCAPES`` to the data directory. Otherwise,
the data are synthetic shapes.
"""

import os

from sklearn.pipeline import make_pipeline
from sksegment import FCNSegmenter
from sksegment.datasets import load_cityscapes, make_shapes
from sksegment.metrics import evaluate_segmentation
from sksegment.plot import plot_segmentation
from sksegment.transforms import RandomFlip, Resize

if directory := os.environ.get("CITYSCAPES"):
    train = load_cityscapes(directory, "train", raw_ids=True)
    test = load_cityscapes(directory, "val", raw_ids=True)
else:
    train = make_shapes(80, random_state=0, return_X_y=False)
    test = make_shapes(20, random_state=1, return_X_y=False)
names = test.target_names

# %%
# Resize the images (to 256 x 256 for Cityscapes), flip them randomly with
# their masks, and train for seven epochs on whole images with unweighted
# cross-entropy.
fcn = FCNSegmenter(
    loss="cross_entropy",
    class_weight=None,
    patch_size=None,
    max_epochs=7,
    random_state=0,
)
model = make_pipeline(Resize(256 if directory else 64), RandomFlip(), fcn)
model.fit(train.data, train.target)

# %%
# Compute the IoU of each class. ``predict_iter`` yields one mask at a time, so
# memory use does not grow with the test set.
mask_iterator = fcn.predict_iter(model[:-1].transform(test.data))
report = evaluate_segmentation(test.target, mask_iterator, target_names=names)
print(report.per_class["iou"].round(3))

# %%
# Plot a test image with its ground truth and prediction.
(mask,) = model.predict(test.data[:1])
plot_segmentation(
    test.data[0], test.target[0], mask, target_names=names, colors=test.colors
)
