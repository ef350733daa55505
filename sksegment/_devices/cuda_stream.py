"""A second CUDA stream, on which transfers and postprocessing overlap with a running network."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


class CUDASideStream:
    """Runs work concurrently with the current stream, and is idle again after `run_after`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _get_stream(device)

    def upload(self, tensor: Tensor) -> Tensor:
        """Return a copy of the host `tensor` for use on the current stream, without blocking."""
        # `pin_memory` keeps the strides, so for a window it would allocate rows of the whole image.
        pinned = tensor.contiguous().pin_memory()
        current_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = pinned.to(self._device, non_blocking=True)
        current_stream.wait_stream(self._stream)
        # Otherwise the next upload could reuse this memory while queued kernels still read it.
        uploaded.record_stream(current_stream)
        return uploaded

    def record_event(self) -> torch.cuda.Event:
        """Return an event that completes with the work queued so far on the current stream."""
        return torch.cuda.current_stream(self._device).record_event()

    @contextmanager
    def run_after(self, event: torch.cuda.Event) -> Iterator[None]:
        """Run the block on this stream. Its downloads wait for `event`, not for later kernels.

        Tensors of the current stream that the block uses must stay referenced until it exits.
        """
        self._stream.wait_event(event)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()


@cache  # the allocator caches memory separately for each stream
def _get_stream(device: torch.device) -> torch.cuda.Stream:
    # The host waits for these kernels, so they get priority over the network's. torch also takes
    # such a stream from another pool than those on which training captures graphs.
    return torch.cuda.Stream(device, priority=-1)
