"""The Throughput tab's server side.

An error while TensorBoard imports a plugin stops TensorBoard. So this module imports only what
TensorBoard itself needs, and the rest of the package loads inside a request.
"""

import importlib.util
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from tfthroughput._events import PLUGIN_NAME

_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css"}

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]


class ThroughputPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._context = context

    def is_active(self) -> bool:
        """Always: without logs, the tab says how to make some."""
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/index.js", tab_name="Throughput", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Application]:
        routes = {f"/{path.name}": _static for path in _STATIC.glob("*") if path.suffix in _TYPES}
        handlers = {**routes, "/plotly.js": _plotly, "/data": self._data}
        return {route: _application(handler) for route, handler in handlers.items()}

    def _data(self, request: Request) -> Response:
        from tfthroughput.dashboard import data

        logs = data.Logs(self._context.data_provider, request.environ)
        return _json(data.page_data(logs, request.args.getlist("run")))


def _application(handler: Callable[[Request], Response]) -> Application:
    def serve(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        try:
            response = handler(Request(environ))
        except Exception as error:
            logging.getLogger(__name__).exception("The Throughput tab could not answer.")
            response = _json({"error": f"{type(error).__name__}: {error}"}, status=500)
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-cache"
        return response(environ, start_response)

    return serve


def _json(document: object, status: int = 200) -> Response:
    return Response(json.dumps(document), status, mimetype="application/json")


def _file(path: Path, request: Request) -> Response:
    response = Response(path.read_bytes(), mimetype=_TYPES[path.suffix])
    response.add_etag()
    return response.make_conditional(request)


def _static(request: Request) -> Response:
    return _file(_STATIC / request.path.rpartition("/")[2], request)


def _plotly(request: Request) -> Response:
    """The chart library, from the `plotly` package, so that the page needs no network."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Run `pip install plotly`.")
    return _file(Path(spec.origin).parent / "package_data" / "plotly.min.js", request)
