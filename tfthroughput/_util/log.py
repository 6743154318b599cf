"""The package's logger, for failures that are handled and so do not concern most users.

To see them: `logging.basicConfig(); logging.getLogger("tfthroughput").setLevel(logging.DEBUG)`.
"""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("tfthroughput")


@contextlib.contextmanager
def tolerating(action: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Logs and suppresses errors of these kinds. `action` completes "Could not ..."."""
    try:
        yield
    except kinds:
        logger.debug("Could not %s", action, exc_info=True)
