"""Progress bars, for someone who is watching: at a terminal or in a notebook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # or tqdm leaves a thread running


@contextlib.contextmanager
def progress(
    description: str, total: int | None, unit: str, *, shown: bool = True, delay: float = 1.0
) -> Iterator[Callable[[int], None]]:
    """Give a thread-safe function that counts work done. The bar appears after `delay` seconds."""
    if not (shown and _is_watched()):
        yield lambda count: None
        return
    updating, scaled = threading.Lock(), total is None or total > 9999
    with Bar(total=total, desc=description, unit=unit, unit_scale=scaled, delay=delay) as bar:

        def advance(count: int) -> None:
            with updating:
                bar.update(count)

        yield advance


def _is_watched() -> bool:
    # Jupyter and Colab both put an ipykernel stream in the place of stderr.
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or bool(sys.stderr and sys.stderr.isatty())
