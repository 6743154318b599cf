"""The Throughput tab's server side.

An error while TensorBoard imports a plugin stops TensorBoard. So this module imports only what
TensorBoard itself needs, and the rest of the package loads inside a request.
"""

import json
import math
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from tfthroughput._events import PLUGIN_NAME
from tfthroughput._util.log import logger
from tfthroughput.dashboard.assets import STATIC, plotly_script

_TYPES = {".js": "text/javascript", ".css": "text/css"}

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]


class ThroughputPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._context = context
        self._folders: Any = None
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        """Always: without logs, the tab says how to make some."""
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/index.js", tab_name="Throughput", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Application]:
        routes = {f"/{path.name}": _static for path in STATIC.glob("*") if path.suffix in _TYPES}
        handlers = {**routes, "/plotly.js": _plotly, "/data": self._data}
        return {route: _application(handler) for route, handler in handlers.items()}

    def _data(self, request: Request) -> Response:
        """Answers `?run=NAME&run=OTHER&from=STEP&to=STEP`, of which each part is optional."""
        from tfthroughput.dashboard import data, logs

        source = logs.TensorBoardLogs(self._context.data_provider, request.environ)
        first, last = (request.args.get(end, math.nan, type=float) for end in ("from", "to"))
        zoom = (first, last) if 0 < last - first < math.inf else None
        with self._lock:
            self._folders = self._folders or logs.LocalFolders(self._context.flags)
            return _json(data.page_data(source, self._folders, request.args.getlist("run"), zoom))


def _application(handler: Callable[[Request], Response]) -> Application:
    def serve(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        try:
            response = handler(Request(environ))
        except Exception as error:  # Whatever it is, the page shows it and asks again.
            logger.exception("The Throughput tab could not answer.")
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
    return _file(STATIC / request.path.rpartition("/")[2], request)


def _plotly(request: Request) -> Response:
    if script := plotly_script():
        return _file(script, request)
    return _json({"error": "plotly is not installed where TensorBoard runs", "missing": True}, 404)
