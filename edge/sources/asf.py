"""Checking a WMV file's blocks. FFmpeg steps over damaged ones, and drops a cut-off file's length, without a word."""

import struct
import uuid
from pathlib import Path

import numpy as np

_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_DATA_HEADER_BYTES = 50
_BLOCK_BEGINS = 0x82
_BROADCAST = 1
"""The flag of a file whose counts are not valid."""


def asf_length_s(path: Path) -> float:
    """As its header states it, or 0."""
    with path.open("rb") as file:
        properties = file.read(1 << 20).partition(_FILE_PROPERTIES)[2]
    if len(properties) < 80:
        return 0.0
    played, preroll_ms, flags = struct.unpack_from("<48xQ8xQI", properties)
    return 0.0 if flags & _BROADCAST else float(played / 1e7 - preroll_ms / 1e3)


def asf_damage(path: Path) -> str | None:
    content = np.memmap(path, np.uint8, "r")
    head = content[: 1 << 20].tobytes()
    if len(properties := head.partition(_FILE_PROPERTIES)[2]) < 80:
        return None
    blocks, flags, block_bytes = struct.unpack_from("<40xQ24xII", properties)
    if flags & _BROADCAST or not block_bytes:
        return None
    data = content[int.from_bytes(head[16:24], "little") + _DATA_HEADER_BYTES :]
    if len(data) < blocks * block_bytes:
        return f"it holds {len(data) // block_bytes} of its {blocks} blocks"
    firsts = data[: blocks * block_bytes : block_bytes]
    if blocks and firsts[0] == _BLOCK_BEGINS and (damaged := np.flatnonzero(firsts != _BLOCK_BEGINS)).size:
        return f"{len(damaged)} of its {blocks} blocks are lost, from {damaged[0] / blocks:.0%} of the way in"
    return None
