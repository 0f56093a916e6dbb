"""A stand-in for `tabload.device.cuda.runtime` that is as unkind as CUDA is allowed to be.

"Device" memory is host memory. Work on a stream runs only when something waits for it, so copies
finish as late as they can and streams run out of step. Memory is overwritten with `POISON` at the
first moment that torch's allocators could reuse it.
"""

import ctypes
import threading
import weakref
from collections import deque

import numpy as np
import torch

POISON = 0xA5


class Stream:
    def __init__(self, lock):
        self._lock = lock
        self._work = deque()
        self._given = self._done = 0

    def give(self, work):
        with self._lock:
            self._work.append(work)
            self._given += 1

    def event(self):
        """A function that runs the stream up to this point, and no further."""
        target = self._given

        def reach():
            with self._lock:
                while self._done < target:
                    self._done += 1
                    self._work.popleft()()

        return reach

    def finish(self):
        self.event()()


class Allocation:
    def __init__(self, nbytes):
        raw = np.full(nbytes + 64, POISON, np.uint8)
        self.bytes = raw[-raw.ctypes.data % 64 :][:nbytes]
        self.address = self.bytes.ctypes.data
        self.streams = set()  # those that the allocator knows to be using it
        self.storage = None

    def holds(self, tensor):
        return 0 <= tensor.data_ptr() - self.address < len(self.bytes)


class GpuDouble:
    """Plug it in with `monkeypatch.setattr("tabload.device.cuda.runtime", GpuDouble())`."""

    def __init__(self, count=2):
        self.count = count
        self.local = threading.local()
        self._lock = threading.RLock()
        self.side = [Stream(self._lock) for _ in range(count)]
        self.compute = [Stream(self._lock) for _ in range(count)]
        self.host, self.device = [], [[] for _ in range(count)]
        self.uploads = []  # (gpu, bytes, thread)
        self.drains = []  # threads
        self.pinned_now = self.pinned_peak = 0

    # The seam.

    def device_count(self):
        return self.count

    def current_device(self):
        return getattr(self.local, "gpu", 0)

    def pinned_bytes(self, nbytes, gpu):
        with self._lock:
            self.pinned_now += nbytes
            self.pinned_peak = max(self.pinned_peak, self.pinned_now)
        return self._allocate(nbytes, self.host, self._free_host)

    def upload(self, host, gpu):
        self.uploads.append((gpu, host.nbytes, threading.current_thread()))
        memory = self._allocate(host.nbytes, self.device[gpu], self._free_device, gpu)
        self._copy(memory.data_ptr(), host, self.side[gpu])
        return memory

    def after_uploads(self, gpu):
        return self.side[gpu].event()

    def after_own_work(self, gpu):
        return self.compute[gpu].event()

    def wait(self, event, gpu):
        self.compute[gpu].give(event)

    def record_stream(self, tensor, gpu):
        self._track(tensor, self.device[gpu], self.compute[gpu])

    def pin(self, value, gpu):
        return value.clone() if isinstance(value, torch.Tensor) else value.pin_memory()

    def move(self, value, gpu):
        is_tensor = isinstance(value, torch.Tensor)
        return value.clone() if is_tensor else value.to(torch.device("cuda", gpu))

    def drain(self):
        self.drains.append(threading.current_thread())
        self.finish()

    # What a user does.

    def read(self, tensor, gpu=0):
        """Queue a kernel or `non_blocking` copy that reads `tensor`, without keeping it alive.

        The result holds what was read once the compute stream has got there.
        """
        result = torch.empty_like(tensor)
        assert result.stride() == tensor.stride() or tensor.is_contiguous()
        self._copy(result.data_ptr(), tensor, self.compute[gpu])
        self.compute[gpu].give(lambda: result)
        return result

    def value(self, tensor, gpu=0):
        """As `tensor.cpu()`: it waits for the compute stream alone."""
        self.compute[gpu].finish()
        return tensor.clone()

    def finish(self):
        """Run everything, the side streams as far ahead as they may get."""
        for stream in (*self.side, *self.compute):
            stream.finish()

    def is_pinned(self, tensor):
        return any(allocation.holds(tensor) for allocation in self.host)

    def is_on(self, tensor, gpu):
        return any(allocation.holds(tensor) for allocation in self.device[gpu])

    # torch's allocators.

    def _allocate(self, nbytes, pool, free, *arguments):
        allocation = Allocation(nbytes)
        handle = allocation.bytes[:]
        weakref.finalize(handle, free, allocation, *arguments).atexit = False
        tensor = torch.from_numpy(handle)
        allocation.storage = tensor.untyped_storage()._cdata
        pool.append(allocation)
        return tensor

    def _copy(self, target, source, stream):
        address, nbytes = source.data_ptr(), source.nbytes
        stream.give(lambda: ctypes.memmove(target, address, nbytes))
        self._track(source, self.host, stream)

    def _track(self, tensor, pool, stream):
        """As torch does, know a tensor only by the storage that was allocated."""
        for allocation in pool:
            if allocation.holds(tensor) and allocation.storage == tensor.untyped_storage()._cdata:
                allocation.streams.add(stream)

    def _free_host(self, allocation):
        waiting = set(allocation.streams)

        def passed(stream):
            waiting.discard(stream)
            if not waiting:
                allocation.bytes[:] = POISON
                self.pinned_now -= len(allocation.bytes)

        with self._lock:
            for stream in allocation.streams:
                stream.give(lambda stream=stream: passed(stream))
            if not waiting:
                passed(None)

    def _free_device(self, allocation, gpu):
        """The stream that allocated it may reuse it at once, unless others were recorded."""
        with self._lock:
            for stream in allocation.streams:
                stream.give(lambda: self.side[gpu].give(lambda: allocation.bytes.fill(POISON)))
            if not allocation.streams:
                self.side[gpu].give(lambda: allocation.bytes.fill(POISON))


def plug_in(monkeypatch):
    """A fresh double behind the seam, with an empty quarantine."""
    double = GpuDouble()
    monkeypatch.setattr("tabload.device.cuda.runtime", double)
    monkeypatch.setattr("tabload.device.quarantine._dropped", [])
    return double
