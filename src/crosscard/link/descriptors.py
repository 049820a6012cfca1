"""Running out of file descriptors, which otherwise passes for a lack of memory, a missing peer or a broken one."""

import contextlib
import errno
import os
import resource

from crosscard.errors import CrosscardError, ResourceError

# The last is what passing a descriptor gets, when too many are on their way.
_CODES = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)


def lacks_descriptors(error: BaseException) -> bool:
    if isinstance(error, CrosscardError):  # it may quote a peer's shortage
        return False
    if isinstance(error, RuntimeError):  # torch's libraries keep only the text
        return os.strerror(errno.EMFILE).lower() in str(error).lower()
    return isinstance(error, OSError) and error.errno in _CODES


def descriptor_shortage(error: BaseException) -> ResourceError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return ResourceError(
        f"Process {os.getpid()} has run out of file descriptors, of which it may have {limit:,}. "
        f"Close some files, or raise `ulimit -n`: {error}"
    )


def blame_descriptors(error: BaseException) -> None:
    """Raise a `ResourceError` if `error` came of a shortage of descriptors."""
    if lacks_descriptors(error):
        raise descriptor_shortage(error) from error


def need_descriptors(count: int) -> None:
    """Raise a `ResourceError` unless `count` more can be opened."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open("/", os.O_PATH))
        except OSError as error:
            blame_descriptors(error)
