"""Superseded by `maxtrn.storage.files`. This file goes when its last caller has moved."""

from maxtrn.storage.files import open_bytes, open_text, reading

__all__ = ["open_bytes", "open_text", "reading"]
