"""The two ways the library refuses."""


class ModelError(Exception):
    """A model, or what was asked of it, is at fault.

    `code` is stable and meant for programs. `detail` names the cause and the way out.
    """

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class MovedError(RuntimeError):
    """A payload, node or graph was used after it gave its contents away. This is a bug in the caller."""
