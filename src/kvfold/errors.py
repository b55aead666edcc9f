"""The errors that kvfold raises."""


class KVFoldError(Exception):
    """The base of every kvfold error. A call that raises one has changed nothing."""


class InvalidInput(KVFoldError, ValueError):
    """An argument or a file is wrong, or asks for something that kvfold cannot do correctly."""


class OutOfPages(KVFoldError):
    """The cache has reached its byte limit, or the machine has no more memory to give."""


class UnsupportedModel(KVFoldError):
    """The model needs something from its cache or its attention that kvfold does not provide."""


class BackendUnavailable(KVFoldError):
    """The backend that was asked for is not installed, or cannot use this device."""


class CacheFileError(KVFoldError):
    """A saved cache cannot be written or read: it is missing, truncated, altered, newer, or for another model."""
