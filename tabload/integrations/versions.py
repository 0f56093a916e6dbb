"""The versions that the integrations were tested with."""

import sys
import warnings

LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
TESTED = dict.fromkeys(LIGHTNING, "2.6") | {"accelerate": "1.16", "datasets": "5.2", "ray": "2.61"}

_warned: set[str] = set()


def warn_if_untested(package: str) -> None:
    """Warn once of another version, since integrations rest on their frameworks' private names."""
    version = str(getattr(sys.modules.get(package), "__version__", "unknown"))
    if package not in _warned and version.split(".")[:2] != TESTED[package].split("."):
        _warned.add(package)
        warnings.warn(
            f"tabload was tested with {package} {TESTED[package]}, and this is {version}. Check "
            "that ranks get different rows and that a resume is exact. Passing shard= and seed= "
            "to tl.DataLoader is least likely to break.",
            stacklevel=2,
        )
