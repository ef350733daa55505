"""
Land-cover mapping from a GeoTIFF and polygons
==============================================

This example trains on a GeoTIFF and a few labelled polygons, and writes a
georeferenced land-cover map. The scene is synthetic. The same code handles
scenes that are larger than memory.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from scipy.ndimage import gaussian_filter
from sklearn.model_selection import GroupKFold, cross_val_score
from sksegment import SegNetSegmenter
from sksegment.datasets import load_scene
from sksegment.model_selection import split_scene
from sksegment.plot import plot_segmentation

# %%
# The scene has three land-cover classes and four noisy 16-bit bands. One
# corner is outside the swath, and has the no-data value.

rng = np.random.default_rng(0)
noise = rng.normal(size=(3, 256, 384))
land_cover = gaussian_filter(noise, (0, 14, 14)).argmax(axis=0)
spectra = np.array([[9, 7, 5, 3], [5, 8, 5, 30], [9, 11, 13, 20]]) * 100
bands = rng.normal(spectra[land_cover], 250).clip(1).astype(np.uint16)
bands = bands.transpose(2, 0, 1)
bands[:, np.indices(land_cover.shape).sum(axis=0) < 90] = 0

temporary_directory = tempfile.TemporaryDirectory()
directory = Path(temporary_directory.name)
transform = rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)
georeference = {"crs": "EPSG:32633", "transform": transform}
profile = {"width": 384, "height": 256, "count": 4, "dtype": "uint16"}
path = directory / "scene.tif"
with rasterio.open(
    path, "w", "GTiff", nodata=0, **georeference, **profile
) as file:
    file.write(bands)

# %%
# Generate small squares that contain a single class. They replace polygons
# drawn in a GIS.

squares = []
names = []
for row, column in rng.integers((50, 50), (244, 372), (90, 2)):
    patch = land_cover[row : row + 12, column : column + 12]
    if np.ptp(patch) == 0:
        x, y = rasterio.transform.xy(transform, row, column, offset="ul")
        squares.append(shapely.box(x, y - 120, x + 120, y))
        names.append(["water", "forest", "soil"][patch[0, 0]])
pyogrio.raw.write(
    directory / "fields.gpkg",
    shapely.to_wkb(squares),
    [np.array(names, object)],
    ["cover"],
    crs="EPSG:32633",
    geometry_type="Polygon",
)

# %%
# With ``field``, pixels outside the polygons are unlabelled. Neighbouring
# pixels are correlated, so cross-validation holds out whole blocks.

scene = load_scene(path, directory / "fields.gpkg", field="cover")
X_blocks, y_blocks, groups = split_scene(scene.data, scene.target, 64)
model = SegNetSegmenter(encoder="basic", depth=1, patch_size=16)
model.set_params(random_state=0)
folds = GroupKFold(3)
print(cross_val_score(model, X_blocks, y_blocks, groups=groups, cv=folds))

# %%
# The output is a GeoTIFF with the CRS, transform and no-data pixels of the
# scene, and a colour for each class.

model.fit(scene.data, scene.target)
model.predict_to_folder(scene.data, directory / "maps")
result = load_scene(path, directory / "maps" / "scene.tif")
labels = scene.target[0], result.target[0]
plot_segmentation(scene.data[0], *labels, target_names=scene.target_names)
temporary_directory.cleanup()
