"""Progress bars, and ordered multithreaded mapping with bounded memory."""

import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, cast

from sksegment._utils.types import Verbosity

if TYPE_CHECKING:
    from tqdm import tqdm

_PROGRESS_DELAY_SECONDS = 2  # shorter work needs no progress bar
_MAX_THREADS = 32  # more decoder threads mostly wait for the GIL and the disk
_MAX_CHUNK_LENGTH = 8  # enough to amortize the cost of submitting a chunk
#: Small results are chunked so that all pending chunks total about this size.
_TOTAL_CHUNK_BYTES = 16 << 20
#: The maximum total size of prefetched results, unless a single result is larger.
_MAX_PREFETCH_BYTES = 256 << 20


def is_progress_shown(verbose: Verbosity) -> bool:
    """Resolve "auto" to whether the output is a terminal or a notebook."""
    if verbose != "auto":
        return bool(verbose)
    in_terminal = sys.stderr is not None and sys.stderr.isatty()
    return in_terminal or "ipykernel" in sys.modules


class _HiddenProgressBar:
    """Replaces a disabled bar, because tqdm takes longer to import than an image to decode."""

    n = 0

    def __init__(self, iterable: Iterable[Any] = (), **options: object) -> None:
        self._iterable = iterable

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterable)

    def update(self, increment: float = 1) -> None:
        pass

    def set_postfix_str(self, text: str, refresh: bool = True) -> None:
        pass


def progress_bar(
    description: str, total: float | None, verbose: Verbosity = "auto", **options: Any
) -> "tqdm":
    """Create a bar. With `verbose="auto"` it appears after a delay, in terminals and notebooks."""
    if not is_progress_shown(verbose):
        return cast("tqdm", _HiddenProgressBar(**options))
    from tqdm import tqdm

    delay = _PROGRESS_DELAY_SECONDS if verbose == "auto" else 0
    return tqdm(desc=description, total=total, delay=delay, **options)


def track_progress[Item](items: Collection[Item], description: str) -> Iterable[Item]:
    """Iterate over files with a progress bar, for work too cheap to benefit from threads."""
    return progress_bar(description, len(items), iterable=items, unit="file")


@cache
def get_thread_count() -> int:
    """Return the number of decoder threads that this process may use."""
    from joblib import cpu_count  # a slow import, which one image does not need

    # joblib and Dask set this variable in their workers to prevent oversubscription.
    configured = os.environ.get("OMP_NUM_THREADS", "")
    max_threads = int(configured) if configured.isdigit() else _MAX_THREADS
    return max(1, min(cpu_count(), max_threads))


def map_with_prefetch[Item, Result](
    func: Callable[[Item], Result], items: Iterable[Item], thread_count: int, buffer_size: int
) -> Iterator[Result]:
    """Yield `func(item)` in order, computing at most `buffer_size` results in advance.

    `Executor.map(buffersize=)` needs Python 3.14, and the CUDA images have 3.12. joblib's Parallel
    has no backpressure, and polls for results every 10 ms.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        futures = (pool.submit(func, item) for item in items)
        pending = deque(islice(futures, buffer_size))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()


def iter_with_prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which is None, while a thread computes the next one."""

    def get_next_item() -> Item | None:
        return next(items, None)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(get_next_item)
        while (item := future.result()) is not None:
            future = pool.submit(get_next_item)
            yield item


def parallel_map[Item, Result](
    func: Callable[[Item], Result],
    items: Sequence[Item],
    description: str | None = None,
    verbose: Verbosity = "auto",
) -> Iterator[Result]:
    """Yield `func(item)` in order from a thread pool. Show progress only with a `description`."""
    if not len(items):
        return
    if not description:
        verbose = False
    with progress_bar(description or "", len(items), verbose, unit="file") as bar:
        # The size of the first result determines how many fit in memory at once.
        first_result = func(items[0])
        result_bytes = 1 + getattr(first_result, "nbytes", 0)
        yield first_result
        del first_result
        bar.update()
        for results in _map_in_chunks(func, items[1:], result_bytes):
            bar.update(len(results))
            yield from results


def _map_in_chunks[Item, Result](
    func: Callable[[Item], Result], items: Sequence[Item], result_bytes: int
) -> Iterator[list[Result]]:
    """Submit several `items` per task, which reduces contention for the GIL."""
    thread_count = get_thread_count() if len(items) > 1 else 1
    memory_limit = _TOTAL_CHUNK_BYTES // (2 * thread_count * result_bytes)
    load_balance_limit = len(items) // (4 * thread_count)
    length = max(1, min(_MAX_CHUNK_LENGTH, memory_limit, load_balance_limit))
    chunks = (items[start : start + length] for start in range(0, len(items), length))

    def map_chunk(chunk: Sequence[Item]) -> list[Result]:
        return list(map(func, chunk))

    if thread_count == 1:
        return map(map_chunk, chunks)
    buffer_size = max(1, min(2 * thread_count, _MAX_PREFETCH_BYTES // result_bytes))
    return map_with_prefetch(map_chunk, chunks, thread_count, buffer_size)
