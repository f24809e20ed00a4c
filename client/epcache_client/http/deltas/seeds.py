"""Choose the seeds of a download: the files on this machine that may hold some of its bytes."""

import contextlib
import itertools
import math
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.chunks import WINDOW_BYTES, Sample, anchor_pattern

_MIN_SEED_BYTES = 64 << 10
_MAX_LISTED = 1000
"""For each folder that is named, since an output folder may be a whole home."""
_SIZE_FACTOR = 3
"""A group's seeds together are at most so many times the download's size, which bounds the cost of looking."""
_MIN_SHARED_STRETCHES = 2
"""One may be no more than the text that any two of a vendor's blobs have."""
_WINDOWS_AT_ONCE = 64


class Seed(NamedTuple):
    path: Path
    size: int
    stamp: list[int]
    """From before it was read."""


def choose_seeds(groups: Iterable[Iterable[Path]], size: int) -> list[Seed]:
    """Return, of each group of files and folders, the files whose size is nearest to `size`, as a variant's is."""
    chosen: dict[tuple[int, int] | Path, Seed] = {}
    for group in groups:
        room = _SIZE_FACTOR * size
        files = [each for place in group for each in _files_at(place) if each[1].st_size >= _MIN_SEED_BYTES]
        for path, found in sorted(files, key=lambda each: abs(math.log(each[1].st_size / size))):
            identity = (found.st_dev, found.st_ino) if found.st_ino else path
            if identity not in chosen and found.st_size <= room:
                with contextlib.suppress(OSError):
                    chosen[identity] = Seed(path, found.st_size, stamp_of(path))
                    room -= found.st_size
    return list(chosen.values())


def rank_seeds(seeds: Iterable[Seed], sample: Sample) -> list[tuple[Seed, int]]:
    """Return each seed with the number of the sample's stretches that it shares, most first.

    The list is empty if they share too little to be worth an index.
    """
    shared = [(seed, _shared_stretches(seed, sample)) for seed in seeds] if sample.stretches else []
    if len({stretch for _, stretches in shared for stretch in stretches}) < _MIN_SHARED_STRETCHES:
        return []
    return sorted(((seed, len(stretches)) for seed, stretches in shared), key=lambda each: -each[1])


def _shared_stretches(seed: Seed, sample: Sample) -> set[int]:
    pattern = anchor_pattern(next(iter(sample.stretches))[0])
    offsets, found = range(0, seed.size, sample.stride), set[bytes]()
    with contextlib.suppress(OSError), seed.path.open("rb", buffering=0) as file:
        for first in range(0, len(offsets), _WINDOWS_AT_ONCE):
            windows = []
            for offset in offsets[first : first + _WINDOWS_AT_ONCE]:
                file.seek(offset)
                windows.append(file.read(WINDOW_BYTES))
            found |= sample.stretches.keys() & pattern.findall(b"".join(windows))
    return {sample.stretches[anchor] for anchor in found}


def _files_at(place: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a file, or those below a folder, nearest first. Hidden names, which unfinished files have, are left out."""
    paths = [place]
    for path in paths:
        with contextlib.suppress(OSError):
            found = path.stat() if path is place else path.lstat()
            if stat.S_ISREG(found.st_mode):
                yield path, found
            elif stat.S_ISDIR(found.st_mode) and len(paths) < _MAX_LISTED:
                with os.scandir(path) as entries:
                    listed = itertools.islice(entries, _MAX_LISTED - len(paths))
                    paths += [path / each.name for each in listed if not each.name.startswith(".")]
