"""
Training and predicting on directories
======================================

This example trains on a directory of images and a directory of colour masks,
saves the model, and writes its predictions to a directory.
"""

import tempfile
from pathlib import Path

from PIL import Image
from sksegment import UNetSegmenter, load_model, save_model
from sksegment.datasets import load_segmentation_folder, make_shapes
from sksegment.plot import plot_montage

temporary_directory = tempfile.TemporaryDirectory()
root = Path(temporary_directory.name)
shapes = make_shapes(40, random_state=0, return_X_y=False)
for name in ("images", "masks"):
    (root / name).mkdir()
for index, (image, mask) in enumerate(zip(shapes.data, shapes.target)):
    Image.fromarray(image).save(root / f"images/{index}.jpg", quality=95)
    Image.fromarray(shapes.colors[mask]).save(root / f"masks/{index}.png")

# %%
# ``classes`` maps names to colours. Several colours can map to one class.
background, disc, square, triangle = map(tuple, shapes.colors)
classes = {
    "background": background,
    "round": disc,
    "angular": [square, triangle],
}
images, masks = root / "images", root / "masks"
X, Y = load_segmentation_folder(
    images, masks, classes=classes, return_X_y=True
)
model = UNetSegmenter(max_epochs=15, random_state=0).fit(X, Y)
save_model(model, root / "model.safetensors")

# %%
# The model stores the class names and colours, and uses them in the output
# files and the legend.
model = load_model(root / "model.safetensors")
paths = model.predict_to_folder(images, root / "predicted")
plot_montage(X, paths, max_images=8, target_names=model)
