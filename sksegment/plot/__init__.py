"""Plots of masks, boxes, metrics and training. Functions draw on axes and never call `show`."""

from sksegment.plot._anomalies import plot_anomaly_map
from sksegment.plot._boxes import plot_boxes
from sksegment.plot._charts import plot_class_frequencies, plot_confusion
from sksegment.plot._history import LivePlot, plot_history
from sksegment.plot._instances import plot_instance_errors, plot_instances
from sksegment.plot._labelling import plot_images_to_label, plot_label_errors
from sksegment.plot._masks import overlay, plot_errors, plot_montage, plot_segmentation
from sksegment.plot._volumes import plot_volume

__all__ = [
    "LivePlot",
    "overlay",
    "plot_anomaly_map",
    "plot_boxes",
    "plot_class_frequencies",
    "plot_confusion",
    "plot_errors",
    "plot_history",
    "plot_images_to_label",
    "plot_instance_errors",
    "plot_instances",
    "plot_label_errors",
    "plot_montage",
    "plot_segmentation",
    "plot_volume",
]
