"""Pinned memory and the copy to the GPU."""

from tabload.device.choice import check_device, open_delivery
from tabload.device.delivery import Delivery, Staged

__all__ = ["Delivery", "Staged", "check_device", "open_delivery"]
