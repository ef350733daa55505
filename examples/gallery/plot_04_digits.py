"""
A CNN for digit classification
==============================

This example reproduces a MATLAB tutorial that classifies ten 10 x 10 colour
images, stored in directories named 0 to 9. Set the environment variable
``DIGITS`` to use your own directory.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sksegment import CNNDigitClassifier
from sksegment.datasets import load_image_folder
from sksegment.plot import LivePlot, plot_montage

temporary_directory = tempfile.TemporaryDirectory()
if not (directory := os.environ.get("DIGITS")):
    directory = Path(temporary_directory.name)
    for digit, digit_image in enumerate(load_digits().images[:10]):
        (directory / str(digit)).mkdir()
        pixels = np.uint8(np.pad(digit_image, 1)[..., None] * [15, 11, 4])
        Image.fromarray(pixels).save(directory / str(digit) / "image.png")

X, y = load_image_folder(directory, return_X_y=True)
plot_montage(X, y, n_columns=5)

# %%
# The network has three blocks of convolution, batch normalization and ReLU,
# with pooling between them. ``summary`` lists the layers of an unfitted model.
model = CNNDigitClassifier(channels=(8, 16, 32), random_state=0)
print(model.summary(X[0].shape, n_classes=10))

# %%
# Train with SGD. The model is validated every three steps, and ``LivePlot``
# plots the progress.
model.set_params(
    optimizer="sgd",
    learning_rate=0.01,
    schedule="constant",
    max_epochs=10,
    augment=False,
    validation_interval=3,
    callbacks=[LivePlot()],
)
model.fit(X, y, X_val=X, y_val=y)
print(model.predict(X))

# %%
# Ten images only show that the network can fit its training set. With more
# data and the default parameters, it generalizes to a test set. It also
# accepts flattened images.
X_flat, digits = load_digits(return_X_y=True)
model = CNNDigitClassifier(random_state=0).fit(X_flat[:1200], digits[:1200])
print(model.score(X_flat[1200:], digits[1200:]))
