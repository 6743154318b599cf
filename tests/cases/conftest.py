from tests.gpu.fake_driver import fake_driver  # noqa: F401
from tests.monitor.conftest import no_other_programs, on_gpu, own_loaders, patience  # noqa: F401
