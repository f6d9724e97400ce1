"""The errors that a user can cause. Each message says what is wrong, where, and what to do."""


class ScaleGNNError(Exception):
    """The base of every error that a user can cause."""


class DataError(ScaleGNNError, ValueError):
    """A graph, file or node id is malformed."""


class OptionError(ScaleGNNError, ValueError):
    """An argument is invalid, or does not go with another."""


class RelationError(OptionError):
    """A relation was named that the graph does not have."""


class StorageError(ScaleGNNError):
    """A read, write or download failed."""


class OutageError(StorageError):
    """A remote store does not answer."""


class WriterError(StorageError):
    """Another process is writing the same graph or run."""


class BudgetError(ScaleGNNError):
    """The work does not fit in the memory allowed."""


class TrainingError(ScaleGNNError):
    """Training cannot go on."""


class RankError(TrainingError):
    """Another process of the run has failed."""


class ScaleGNNWarning(UserWarning):
    """The run goes on, but its result may not be what the user meant."""
