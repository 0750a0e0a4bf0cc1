from tests.core import operators


def pytest_generate_tests(metafunc):
    operators.parametrise(metafunc)
