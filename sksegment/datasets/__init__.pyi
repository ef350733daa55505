from ._box_formats import convert_boxes
from ._camvid import fetch_camvid, load_camvid
from ._cityscapes import load_cityscapes
from ._class_directories import load_image_folder
from ._coco import load_coco
from ._coco_writer import write_coco
from ._counts import count_labels, median_frequency_weights
from ._directories import (
    load_segmentation_folder,
    read_image,
    read_mask,
)
from ._frames import read_frames
from ._instance_directories import load_instance_folder
from ._label_studio import load_label_studio
from ._labelme import load_labelme
from ._outline_writers import write_imagej_rois, write_qupath
from ._reexports import LazySequence, write_mask
from ._scenes import load_scene
from ._synthetic_images import make_shapes
from ._synthetic_volumes import make_volumes
from ._voc import load_voc
from ._voc_writer import write_voc
from ._volumes import load_volume_folder, read_volume
from ._yolo import load_yolo
from ._yolo_writer import write_yolo

__all__ = [
    "LazySequence",
    "convert_boxes",
    "count_labels",
    "fetch_camvid",
    "load_camvid",
    "load_cityscapes",
    "load_coco",
    "load_image_folder",
    "load_instance_folder",
    "load_label_studio",
    "load_labelme",
    "load_scene",
    "load_segmentation_folder",
    "load_voc",
    "load_volume_folder",
    "load_yolo",
    "make_shapes",
    "make_volumes",
    "median_frequency_weights",
    "read_frames",
    "read_image",
    "read_mask",
    "read_volume",
    "write_coco",
    "write_imagej_rois",
    "write_mask",
    "write_qupath",
    "write_voc",
    "write_yolo",
]
