import pytest

pytest.register_assert_rewrite("tests.parity.harness", "tests.parity.checkpoints")
