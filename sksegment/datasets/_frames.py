"""The reader of videos and time-lapse stacks."""

from sksegment._io.frames.opening import open_frame_file
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import FrameSequence, to_object_array
from sksegment._utils.paths import PathLike


def read_frames(path: PathLike) -> FrameSequence:
    """Open a video or a TIFF stack as a lazy sequence of frames.

    Estimators also take the path itself. Use this function to select frames, to cross-validate, or
    to read the masks that `predict_to_folder` wrote. See :doc:`/video`.

    Parameters
    ----------
    path : str or path
        A video, which needs the extra "video", or a TIFF stack of images or labels.

    Returns
    -------
    frames : lazy sequence
        An integer index decodes one (height, width) or (height, width, bands) frame. A slice or an
        index array gives another lazy sequence. ``frames.times`` has the time of each frame in
        seconds, or NaN if the file declares none.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import tifffile
    >>> from sksegment.datasets import read_frames
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     stack, metadata = np.zeros((5, 8, 8), np.uint8), {"axes": "TYX", "finterval": 30}
    ...     tifffile.imwrite(f"{directory}/a.tif", stack, imagej=True, metadata=metadata)
    ...     read_frames(f"{directory}/a.tif")[::2].times.tolist()
    [0.0, 60.0, 120.0]
    """
    return FrameSequence(to_object_array(open_frame_file(path).list_frames()), ImageReader())
