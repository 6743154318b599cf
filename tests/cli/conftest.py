from tests.gpu.fake_driver import fake_driver  # noqa: F401
