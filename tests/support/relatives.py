"""Files that are large enough for a delta download, and nearly the same. A server names them without parsing them."""

import random
import secrets

from epcache_client.http.deltas.download import MIN_FILE_BYTES

from . import models

SIZE = MIN_FILE_BYTES * 3 // 2


def noise(size=SIZE):
    return random.Random(models.array(4).tobytes()).randbytes(size)


def edited(data, places=5):
    """With a few bytes put in at evenly spread places."""
    step = len(data) // (places + 1) + 1
    return b"edit".join(data[start : start + step] for start in range(0, len(data), step))


def pushed(client, data, folder):
    """Returns a new version whose one file is `data`. The client that pushes must not be the one that saves."""
    path = models.saved(data, folder / f"{(name := secrets.token_hex(6))}.onnx")
    version = client.push(path, f"relative/{name}:1")
    path.unlink()
    return version
