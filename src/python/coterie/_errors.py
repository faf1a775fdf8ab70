import enum


class Code(enum.IntEnum):
    """What went wrong, sorted by what the caller can do about it."""

    cancelled = 0
    invalid_argument = 1
    deadline_exceeded = 2
    not_found = 3
    already_exists = 4
    permission_denied = 5
    resource_exhausted = 6
    failed_precondition = 7
    aborted = 8
    out_of_range = 9
    unimplemented = 10
    internal = 11
    unavailable = 12
    data_loss = 13
    unauthenticated = 14
    unknown = 15


class Error(RuntimeError):
    """A failure, with its `code`, its cause in `message`, and the `task` and the `op` to blame, which may be empty."""

    def __init__(self, code: int, message: str, task: str = "", op: str = "") -> None:
        super().__init__(Code(code), message, task, op)
        self.code = Code(code)
        self.message = message
        self.task = task
        self.op = op

    def __str__(self) -> str:
        place = " on ".join(filter(None, [self.op, self.task]))
        return f"{place}: {self.message}" if place else self.message
