"""Conversations and runs. A service's own code needs these."""

from .dependencies import Owner, Store
from .wiring import Storage, open_storage

__all__ = ["Owner", "Storage", "Store", "open_storage"]
