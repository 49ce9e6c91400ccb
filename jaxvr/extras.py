"""The optional dependencies, which `import jaxvr` does without."""

import importlib.util


def require(extra: str, package: str, user: str = "") -> None:
    """Refuse to go on without `package`, and say which extra brings it."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{user or f'jaxvr.{extra}'} needs {package}. "
            f'In your clone of jaxvr, run: pip install ".[{extra}]"',
            name=package,
        )
