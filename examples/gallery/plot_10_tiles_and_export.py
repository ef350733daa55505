"""
Tiles and export
================

A large image is predicted in blended tiles, and so it is by an exported
model, which needs no torch.
"""

import tempfile

import numpy as np
from sksegment import UNetSegmenter, export_onnx
from sksegment.datasets import make_shapes
from sksegment.plot import plot_segmentation
from sksegment.runtime import load_model

X, Y = make_shapes(120, random_state=0)
model = UNetSegmenter(tile_size=256, max_epochs=10, random_state=0).fit(
    X[60:], Y[60:]
)

# %%
# Sixty unseen images, as one mosaic that needs several tiles.
mosaic = np.vstack([np.hstack(row) for row in np.split(X[:60], 6)])
(tiled,) = model.predict(mosaic[None])
plot_segmentation(mosaic, y_pred=tiled)

# %%
# The exported model runs the same tiles on ONNX Runtime.
with tempfile.TemporaryDirectory() as directory:
    export_onnx(model, f"{directory}/model.onnx")
    exported = load_model(f"{directory}/model.onnx")
labels = exported.predict(mosaic[None])
print(f"They agree on {np.mean(labels[0] == tiled):.2%} of the pixels")
