"""Exceptions by kind. A failure in mid-call poisons its communicator: later calls raise the first cause."""


class Error(Exception):
    """The base of the others. Raised as itself, the operating system or a reduction's callable failed."""


class ConfigError(Error):
    """The cluster file or the rank is wrong, or does not suit this host."""


class InvalidError(Error, ValueError):
    """The arguments make no sense. Nothing was sent, and the call can be made again."""


class RefusedError(Error):
    """The call would lead an FPGA into `fault`, and was not sent. It is safe at `safe_count`, if that is set."""

    def __init__(self, message: str, fault: str, safe_count: int | None) -> None:
        super().__init__(message, fault, safe_count)
        self.fault = fault
        self.safe_count = safe_count

    def __str__(self) -> str:
        return str(self.args[0])


class TimedOutError(Error, TimeoutError):
    """A wait reached its deadline."""


class PeerLostError(Error, ConnectionError):
    """A link ended, or lost data."""


class MismatchError(Error):
    """Ranks disagree on a call or on the cluster file."""


class ProtocolError(Error):
    """A peer broke the protocol."""


class CancelledError(Error):
    """The receive was taken back by its request's `cancel`. Nothing is poisoned."""


class ClosedError(Error):
    """This rank has been closed."""
