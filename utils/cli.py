"""Parse arguments and handle errors in the same way for all scripts."""

import argparse
import functools
import gc
import importlib
import io
import math
import sys
from collections.abc import Callable
from types import ModuleType

VERSION = "0.5.0"


class InputError(ValueError):
    """The input is invalid. The message names the file, line or flag, the value, and the fix."""


class DivergenceExit(SystemExit):
    """The loss is no longer finite. A distinct exit status lets a sweep continue with the other settings."""

    STATUS = 3


class _HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        hide_default = action.default is None or action.default is False or action.default == []
        return action.help if hide_default else super()._get_help_string(action)


def build_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=_HelpFormatter, allow_abbrev=False)


class Range:
    """This argparse type accepts a finite int or float in `low`..`high`."""

    def __init__(self, number_type: Callable[[str], float], low: float, high: float = math.inf) -> None:
        self.number_type = number_type
        self.low, self.high = low, high
        self.__name__ = number_type.__name__  # argparse prints it for text that is not a number

    def __call__(self, text: str) -> float:
        value = self.number_type(text)
        if not self.low <= value <= self.high or math.isinf(value):
            bounds = f"at least {self.low}" if self.high == math.inf else f"in {self.low}..{self.high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        hint = f'it comes with the {extra} extra: pip install ".[{extra}]"'
        raise InputError(f"{module} is not installed; {hint}") from None


@functools.cache
def _freeze_imported_objects() -> None:
    """Stop the garbage collector from scanning the objects of all imports repeatedly, and again at exit."""
    gc.freeze()


def handle_errors(main: Callable[..., None]) -> Callable[..., None]:
    """Exit with a one-line message on input and OS errors. Other exceptions keep their traceback."""

    @functools.wraps(main)
    def wrapper(*arguments: object) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # an unencodable character must not abort the run
            sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
        _freeze_imported_objects()
        try:
            main(*arguments)
        except OSError as error:
            sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)
        except InputError as error:
            sys.exit(f"error: {error}")
        except MemoryError:
            sys.exit("error: out of memory")

    return wrapper
