"""How the converter tells the user something that is not an error."""

import warnings


class ConverterWarning(UserWarning):
    """The data is right, but there is something that the user would want to know."""


def notify(message: str) -> None:
    warnings.warn_explicit(printable(message), ConverterWarning, "to_tf_dataset", 0)


def printable(text: str) -> str:
    """The user's text with anything that a terminal would act on made visible."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
