"""The thread pool that reads image files."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

MAX_WORKER_COUNT = 16


@contextmanager
def create_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose workers divide torch's intra-op threads, and restore the thread count on exit.

    torchrun limits each rank to one thread, so under it the pool uses the rank's share of the CPU cores.
    """
    thread_count = torch.get_num_threads()
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE")
    cores_per_rank = (os.cpu_count() or 1) // int(local_world_size) if local_world_size else 0
    worker_count = min(MAX_WORKER_COUNT, max(thread_count, cores_per_rank))
    threads_per_worker = max(1, thread_count // worker_count)
    pool = ThreadPoolExecutor(worker_count, initializer=_set_worker_threads, initargs=(threads_per_worker,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def _set_worker_threads(thread_count: int) -> None:
    torch.get_num_threads()  # The first call in a thread resets its count to that of the process.
    torch.set_num_threads(thread_count)
