"""Every CUDA call that tabload makes. Tests replace `runtime` with a double."""

from __future__ import annotations

from typing import Any

import torch

Event = Any  # opaque above this module


class Runtime:
    """Calls name their GPU, because a new thread starts on GPU 0 whatever its parent chose."""

    def __init__(self) -> None:
        # One a GPU for the whole process: torch caches device memory per stream, so a new
        # stream each epoch would strand the last one's blocks.
        self._copy_streams: dict[int, torch.cuda.Stream] = {}

    def device_count(self) -> int:
        """Does not initialise CUDA, so the caller can still fork."""
        return torch.cuda.device_count()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def pinned_bytes(self, nbytes: int, gpu: int) -> torch.Tensor:
        with torch.cuda.device(gpu):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, host: torch.Tensor, gpu: int) -> torch.Tensor:
        """Start a copy on the side stream. torch keeps `pinned_bytes` from reuse until it ends."""
        with torch.cuda.device(gpu), torch.cuda.stream(self._copy_stream(gpu)):
            return host.to(torch.device("cuda", gpu), non_blocking=True)

    def after_uploads(self, gpu: int) -> Event:
        return self._copy_stream(gpu).record_event()

    def after_own_work(self, gpu: int) -> Event:
        """An event that follows what this thread's current stream has been given."""
        return torch.cuda.current_stream(gpu).record_event()

    def wait(self, event: Event, gpu: int) -> None:
        """Make this thread's current stream wait. The host does not."""
        torch.cuda.current_stream(gpu).wait_event(event)

    def record_stream(self, tensor: torch.Tensor, gpu: int) -> None:
        """Once freed, keep `tensor` from reuse until this thread's current stream is past it."""
        tensor.record_stream(torch.cuda.current_stream(gpu))

    def pin(self, value: Any, gpu: int) -> Any:
        with torch.cuda.device(gpu):
            return value.pin_memory()

    def move(self, value: Any, gpu: int) -> Any:
        with torch.cuda.device(gpu):
            return value.to(torch.device("cuda", gpu))

    def drain(self) -> None:
        """Block until every stream of every GPU in use has finished what it has been given."""
        for gpu in range(self.device_count()):
            # Synchronising an unused GPU would open a context there, of hundreds of MB.
            if torch._C._cuda_hasPrimaryContext(gpu):  # type: ignore[attr-defined, unused-ignore]
                torch.cuda.synchronize(gpu)

    def _copy_stream(self, gpu: int) -> torch.cuda.Stream:
        if gpu not in self._copy_streams:
            self._copy_streams.setdefault(gpu, torch.cuda.Stream(gpu))  # type: ignore[no-untyped-call]
        return self._copy_streams[gpu]


runtime = Runtime()
