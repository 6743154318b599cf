"""The package's logger, for failures that are handled and so do not concern most users.

To see them: `logging.basicConfig(); logging.getLogger("tfthroughput").setLevel(logging.DEBUG)`.
"""

import logging
from typing import Any

logger = logging.getLogger("tfthroughput")


class tolerating:
    """Logs and suppresses errors of these kinds. `action` completes "Could not ..."."""

    def __init__(self, action: str, *kinds: type[BaseException]) -> None:
        self._action, self._kinds = action, kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if is_tolerated := isinstance(error, self._kinds):
            logger.debug("Could not %s", self._action, exc_info=error)
        return is_tolerated
