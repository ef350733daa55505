"""Public names from other packages. A lazy stub can import only from its own package."""

from sksegment._io.sequence import LazySequence
from sksegment._targets.mask_writer import write_mask

__all__ = ["LazySequence", "write_mask"]
