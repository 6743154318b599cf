from tests.gpu.fake_driver import fake_driver  # noqa: F401
from tests.monitor.conftest import on_gpu  # noqa: F401
