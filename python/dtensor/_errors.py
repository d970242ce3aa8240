"""The exceptions, which the native module raises too."""


class Error(RuntimeError):
    """Any failure of dtensor's."""

    __module__ = "dtensor"


class InvalidInputError(Error, ValueError):
    """An argument, or a file that it names, can't be used as it is."""

    __module__ = "dtensor"


class DamagedCheckpointError(Error):
    """A checkpoint's files are damaged, or changed while they were read."""

    __module__ = "dtensor"


class DeadlineError(Error, TimeoutError):
    """A rank has waited too long for another."""

    __module__ = "dtensor"
