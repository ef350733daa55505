"""
Training a custom network
=========================

``TorchSegmenter`` trains any torch module that maps images to class logits. It
accepts a factory function, which is called with the number of input channels
and the number of classes.
"""

from sksegment import TorchSegmenter
from sksegment.datasets import make_shapes
from sksegment.plot import plot_history, plot_segmentation
from torch import nn


def make_dilated_network(n_channels, n_classes):
    layers = [nn.Conv2d(n_channels, 32, 4, stride=2, padding=1), nn.ReLU()]
    for dilation in (1, 2, 4, 1):
        conv = nn.Conv2d(32, 32, 3, padding=dilation, dilation=dilation)
        layers += [conv, nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, n_classes, 1))


# %%
# Early stopping holds out 10% of the images for validation, and restores the
# weights with the best validation score.
X, Y = make_shapes(200, random_state=0)
model = TorchSegmenter(
    make_dilated_network, max_epochs=15, early_stopping=True, random_state=0
)
model.fit(X[1:], Y[1:])
print(model.summary())
plot_history(model)

# %%
# Predict the held-out image.
plot_segmentation(X[0], Y[0], model.predict(X[:1])[0])
