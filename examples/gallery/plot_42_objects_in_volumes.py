"""
Measuring objects in 3-D
========================

:class:`~sksegment.InstanceSegmenter` separates touching objects in volumes,
and ``measure`` reports their sizes in physical units. See :doc:`/instances_3d`
and :doc:`/measurements`.

The volumes are crops of a brain MRI from NiBabel's test data (MIT licence).
The bright spheres and their labels are generated and added by this script.
"""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage
from sksegment import InstanceSegmenter
from sksegment.datasets import make_volumes
from sksegment.plot import plot_instances

data_directory = Path(nibabel.__file__).parent / "tests/data"
scan = nibabel.load(data_directory / "example4d.nii.gz")
_, labels = make_volumes(
    4, (24, 32, 24), target="instances", n_objects=6, random_state=0
)

temporary_directory = tempfile.TemporaryDirectory()
paths = [f"{temporary_directory.name}/{index}.nii" for index in range(4)]
corners = [(40, 14), (40, 46), (64, 14), (64, 46)]
for path, (x, y), instances in zip(paths, corners, labels):
    crop = scan.slicer[x : x + 24, y : y + 32, :, 0]
    spheres = ndimage.gaussian_filter(400.0 * (instances > 0), 0.6)
    volume = np.float32(crop.get_fdata() + spheres)
    nibabel.save(nibabel.Nifti1Image(volume, crop.affine), path)

# %%
# Labels with three axes select the 3-D network. Train on three volumes, and
# predict the fourth. An object has the same colour in all three slices.
model = InstanceSegmenter(max_epochs=30, random_state=0)
model.fit(paths[:3], labels[:3])
(predicted,) = model.predict(paths[3:])
plot_instances(paths[3], labels[3], predicted)

# %%
# The files have voxels of 2 x 2 x 2.2 mm. The table has each size both in
# voxels and in millimetres.
table = model.measure(paths[3:])
columns = ["volume", "volume_mm3", "equivalent_diameter_mm", "sphericity"]
print(table[columns].round(2))
temporary_directory.cleanup()
