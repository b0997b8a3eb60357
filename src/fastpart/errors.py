"""fastpart's own errors and warnings."""


class CommitUnknownError(OSError):
    """The outcome of a write's commit is unknown. Its table is whole either way."""


class RecoveryError(OSError):
    """A write was cut short, and its files have been changed since, so that neither finishing nor undoing it is safe."""


class FileChangedError(OSError):
    """A file is no longer the one that was listed or opened."""


class CommitWarning(UserWarning):
    """A write has committed, but something is left to do."""
