"""The command line."""

import argparse
import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from dy2st import ConversionError, LoadError, load, to_static
from dy2st.export import array_files
from dy2st.export.summary import summary
from dy2st.export.upgrading import upgrade

_FAILED, _BAD_USE = 1, 2


class _Failure(Exception):
    """Ends the command with a message and an exit code."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dy2st",
        description="Look into, run and upgrade saved models, or show rewritten source.",
        epilog="Exit codes: 0 done; 1 the model or function cannot be used, or it raised an "
        "exception; 2 bad arguments or inputs.",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add(name: str, action: Any, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        command.set_defaults(action=action)
        return command

    inspect = add("inspect", _inspect, "list a saved model's inputs, outputs, state and weights")
    inspect.add_argument("folder", type=Path, metavar="FOLDER")
    inspect.add_argument("--stablehlo", action="store_true", help="also print the program")
    run = add("run", _run, "run a saved model on arrays in files")
    run.add_argument("folder", type=Path, metavar="FOLDER")
    run.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="one input, or FILE.npz for all the arrays in it; may be repeated",
    )
    run.add_argument(
        "--fetch",
        action="append",
        metavar="NAME",
        help="an output or a tap; may be repeated (default: all outputs)",
    )
    run.add_argument(
        "--output", type=Path, metavar="FILE.npz", help="write the arrays here, not to the screen"
    )
    renew = add("upgrade", _upgrade, "rewrite a saved model in place for the installed JAX")
    renew.add_argument("folder", type=Path, metavar="FOLDER")
    show = add("show", _show, "print a function's source as to_static rewrites it")
    show.add_argument(
        "target", metavar="MODULE:FUNCTION", help="such as net.py:step or pkg.net:Net.forward"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        print(arguments.action(arguments), flush=True)
    except (LoadError, ConversionError, _Failure) as error:
        print(f"dy2st: {error}", file=sys.stderr)
        return error.code if isinstance(error, _Failure) else _FAILED
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _inspect(arguments: argparse.Namespace) -> str:
    return summary(arguments.folder, arguments.stablehlo)


def _upgrade(arguments: argparse.Namespace) -> str:
    try:
        return upgrade(arguments.folder)
    except OSError as error:
        cause = error.strerror or error
        raise _Failure(f"{arguments.folder} is left as it was: {cause}", _FAILED) from None


def _run(arguments: argparse.Namespace) -> str:
    model = load(arguments.folder)
    names = arguments.fetch or model.output_names
    try:
        results = model.run(array_files.read_feed(arguments.input, model.input_spec), names)
    except BaseException as error:
        if place := [note for note in getattr(error, "__notes__", ()) if "saved model" in note]:
            raise _Failure(f"{type(error).__name__}: {error}\n{place[0]}", _FAILED) from None
        if not isinstance(error, Exception):
            raise
        is_bad_use = isinstance(error, OSError | TypeError | ValueError)
        raise _Failure(_cause(error), _BAD_USE if is_bad_use else _FAILED) from None
    try:
        arrays = {n: array_files.storable(n, r) for n, r in zip(names, results, strict=True)}
        if arguments.output:
            array_files.write(arguments.output, arrays)
    except (OSError, ValueError) as error:
        cause = f"{arguments.output}: {error.strerror}" if isinstance(error, OSError) else error
        raise _Failure(str(cause), _BAD_USE) from None
    heads = {name: f"{name}: {a.dtype}{list(a.shape)}" for name, a in arrays.items()}
    if arguments.output:
        return "\n".join([f"Wrote {arguments.output}", *(f"  {h}" for h in heads.values())])
    return "\n".join(f"{heads[name]}\n{array}" for name, array in arrays.items())


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _show(arguments: argparse.Namespace) -> str:
    place, _, dotted = arguments.target.rpartition(":")
    if not place or not dotted:
        raise _Failure(f"write MODULE:FUNCTION or FILE:FUNCTION, not {arguments.target}", _BAD_USE)
    found: Any = _import(place)
    for name in dotted.split("."):
        if not hasattr(found, name):
            raise _Failure(f"{place} has no {dotted}: {name!r} is not defined", _BAD_USE)
        found = getattr(found, name)
    if isinstance(found, type):
        raise _Failure(f"{dotted} is a class; name a method, as in {dotted}.__call__", _BAD_USE)
    function = found.fget if isinstance(found, property) else found
    if not callable(function) and not callable(getattr(function, "forward", None)):
        raise _Failure(f"{dotted} is of type {type(found).__name__}, not a function", _BAD_USE)
    static: Any = to_static(function)
    return str(static.code).rstrip("\n")


def _import(place: str) -> ModuleType:
    file = Path(place)
    is_file = file.suffix == ".py" or os.sep in place
    if is_file and not file.is_file():
        raise _Failure(f"there is no file {place}", _BAD_USE)
    sys.path.insert(0, str(file.resolve().parent if is_file else Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Keeps standard output valid Python.
            return _import_file(file) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise _Failure(f"there is no module {place}", _BAD_USE) from None
        cause = f"{type(error).__name__}: {error}"
        raise _Failure(f"importing {place} raised {cause}", _FAILED) from None


def _import_file(file: Path) -> ModuleType:
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_shown"
    loader = importlib.machinery.SourceFileLoader(name, str(file.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.exit(main())
