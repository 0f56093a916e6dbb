"""Telling whether files are the ones that a cache or saved state was made from."""

from collections.abc import Sequence
from itertools import groupby

from tabload.io.digest import json_digest
from tabload.io.file import File
from tabload.io.footer import Footer
from tabload.io.threads import parallel_map

_SAMPLE_BYTES = 1024


def check_unchanged(files: Sequence[File]) -> None:
    """Like `File.check` for each, but one listing answers for a remote folder."""
    unsure = []
    for storage, group in groupby(files, lambda file: file.storage):
        own = list(group)
        listed = storage.listed_versions([file.path for file in own])
        unsure += [file for file in own if listed.get(file.path) != file.version]
    if unsure:
        storage = unsure[0].storage
        parallel_map(File.check, unsure, 1 if storage.local else storage.threads)


def sample_digest(footer: Footer) -> str:
    """A digest of a little of a file's data. Saved state depends on which."""
    file, body = footer.file, footer.file.version.size - footer.size
    if body <= 64 * _SAMPLE_BYTES:
        ranges = [(0, body)]
    else:
        starts = [(body - _SAMPLE_BYTES) * i // 7 for i in range(8)]
        ranges = [(start, start + _SAMPLE_BYTES) for start in starts]
    # Several files are sampled at once, so each takes only a part of the sockets.
    threads = 1 if file.storage.local else 4
    with file.blamed():
        samples = parallel_map(lambda span: file.read(*span), ranges, threads)
        return json_digest([sample.hex() for sample in samples])
