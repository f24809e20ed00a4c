"""Hash a stream on another core, since that takes about a quarter of the time of a fast download."""

import hashlib
import io
import threading

_BATCH_BYTES = 2 << 20


class BackgroundDigest:
    """The SHA-256 of a stream, which follows the contents of the file `start`. It holds at most two batches."""

    def __init__(self, start: io.BufferedRandom | None = None) -> None:
        self._digest = hashlib.file_digest(start, "sha256") if start else hashlib.sha256()
        self._batch: list[bytes] = []
        self._size = 0
        self._thread: threading.Thread | None = None

    def update(self, data: bytes) -> None:
        """Add bytes."""
        self._batch.append(data)
        self._size += len(data)
        if self._size >= _BATCH_BYTES:
            batch = self._next_batch()
            thread = threading.Thread(target=self._digest.update, args=[batch])
            try:
                thread.start()
                self._thread = thread
            except RuntimeError:  # the process may have no more threads, or is ending
                self._digest.update(batch)

    def hexdigest(self) -> str:
        """Return the digest of all that was added."""
        self._digest.update(self._next_batch())
        return self._digest.hexdigest()

    def _next_batch(self) -> bytes:
        """Return the bytes that are waiting, once those before them are hashed."""
        batch, self._batch, self._size = b"".join(self._batch), [], 0
        if self._thread:
            self._thread.join()
        return batch
