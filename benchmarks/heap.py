"""Sample the heap of a process tree from outside."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

_INTERVAL_SECONDS = 0.005


@dataclass
class Peaks:
    """Bytes of anonymous memory. Plain RSS would also count mapped files, which the kernel can drop."""

    idle: int
    idle_tree: int
    root: int = 0
    tree: int = 0

    @property
    def growth(self) -> int:
        return self.tree - self.idle_tree


def heap_of(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)


def _has_own_memory(child: psutil.Process, root: psutil.Process) -> bool:
    """Between vfork and exec, a child shows its parent's command line and its parent's memory."""
    try:
        return child.cmdline() != root.cmdline()
    except psutil.Error:  # one that has ended must not cost the sample of the others
        return False


def settle(pid: int) -> tuple[int, int]:
    """The heap of a process and of its whole tree, once its launchers have done their imports."""
    root = psutil.Process(pid)
    before, busy = None, [each.cpu_times() for each in root.children()]
    while busy and busy != before:
        time.sleep(0.3)
        before, busy = busy, [each.cpu_times() for each in root.children()]
    return heap_of(root), heap_of(root) + sum(map(heap_of, root.children(recursive=True)))


@contextlib.contextmanager
def watch(pid: int) -> Iterator[Peaks]:
    root, done = psutil.Process(pid), threading.Event()
    peaks = Peaks(*settle(pid))

    def sample() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            with contextlib.suppress(psutil.Error):
                children = [each for each in root.children(recursive=True) if _has_own_memory(each, root)]
                own = heap_of(root)
                peaks.root = max(peaks.root, own)
                peaks.tree = max(peaks.tree, own + sum(map(heap_of, children)))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()
