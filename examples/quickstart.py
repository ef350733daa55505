"""Train a small SegNet on synthetic images, print its scores and save a plot."""

from sksegment import SegNetSegmenter
from sksegment.datasets import make_shapes
from sksegment.metrics import evaluate_segmentation
from sksegment.plot import plot_segmentation

X, Y = make_shapes(240, size=32, random_state=0)
names = ["background", "disc", "square", "triangle"]

model = SegNetSegmenter(encoder="basic", max_time=30, random_state=0).fit(X[40:], Y[40:])
masks = model.predict(X[:40])
print(evaluate_segmentation(Y[:40], masks, target_names=names))

# Plot the test image that has the most classes.
index = max(range(40), key=lambda i: len(set(Y[i].flat)))
axes = plot_segmentation(X[index], Y[index], masks[index], target_names=names)
axes[0].figure.savefig("quickstart.png", dpi=80)
print("\nSaved quickstart.png")
