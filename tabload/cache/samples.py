"""The file in which an entry keeps samples of its functions' input. See docs/cache-format.md."""

import json
from pathlib import Path
from typing import Any

from tabload.cache.manifest import SAMPLES, json_checksum, reading_json


def write_samples(folder: Path, samples: Any) -> None:
    content = {"samples": samples, "checksum": json_checksum(samples)}
    (folder / SAMPLES).write_text(json.dumps(content))


def read_samples(folder: Path) -> Any:
    with reading_json(folder / SAMPLES, "is corrupt") as content:
        if content["checksum"] != json_checksum(content["samples"]):
            raise ValueError("its checksum is wrong")
        return content["samples"]
