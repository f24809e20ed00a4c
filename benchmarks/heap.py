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


class _Tree:
    """A process's descendants. psutil reads every process of the machine for that, and this only the new ones."""

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._members: dict[int, psutil.Process] = {}
        self._strangers = {0}
        self._separate: set[int] = set()

    def with_own_memory(self) -> list[psutil.Process]:
        pids = set(psutil.pids()) - {self._root.pid}
        self._members = {pid: each for pid, each in self._members.items() if pid in pids}
        self._strangers &= pids | {0}
        self._separate &= pids
        for pid in sorted(pids - self._strangers - self._members.keys()):
            with contextlib.suppress(psutil.Error):
                parent = (process := psutil.Process(pid)).ppid()
                if parent == self._root.pid or parent in self._members:
                    self._members[pid] = process
                elif parent in self._strangers:
                    self._strangers.add(pid)
        new = self._members.keys() - self._separate
        self._separate |= {pid for pid in new if _has_own_memory(self._members[pid], self._root)}
        return [self._members[pid] for pid in self._separate]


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
    peaks, tree = Peaks(*settle(pid)), _Tree(root)

    def sample() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            with contextlib.suppress(psutil.Error):
                children = tree.with_own_memory()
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
