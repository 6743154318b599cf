"""Where the page's own files and its chart library are."""

import importlib.util
from pathlib import Path

STATIC = Path(__file__).with_name("static")


def plotly_script() -> Path | None:
    """plotly.js from the installed `plotly` package, so that the page needs no network."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        return None
    script = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return script if script.is_file() else None
