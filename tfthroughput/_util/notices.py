"""How the converter tells the user something that is not an error."""

import sys
import warnings

from tfthroughput._util.usercode import main_thread_frames, user_line


class ConverterWarning(UserWarning):
    """The data is right, but there is something that the user would want to know."""


def notify(message: str) -> None:
    """Warns at the user's own call, or at the line where the main thread is waiting."""
    file, line = user_line(sys._getframe()) or _waiting_line() or ("tfthroughput", 0)
    warnings.warn_explicit(printable(message), ConverterWarning, file, line)


def _waiting_line() -> tuple[str, int] | None:
    return user_line(next(main_thread_frames(), None))


def printable(text: str) -> str:
    """The user's text with anything that a terminal would act on made visible."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
