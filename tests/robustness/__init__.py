import pytest

pytest.register_assert_rewrite("tests.robustness.driver", "tests.robustness.fuzzing")
