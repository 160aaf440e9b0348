"""`load`, and the model that it returns."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from dy2st.export import folder, manifest, values, weights
from dy2st.export.manifest import LoadError, Manifest
from dy2st.export.running import Program, Runner
from dy2st.export.sessions import Session
from dy2st.export.signature import Inputs, collector
from dy2st.export.stablehlo import Module
from dy2st.export.values import Recipe
from dy2st.input_spec import InputSpec
from dy2st.ir import widths

_WIDE = ("int64", "uint64", "float64", "complex128")


def load(path: str | os.PathLike[str]) -> "SavedModel":
    """Read the folder that `save` wrote. One that cannot be used raises `LoadError`."""
    place = folder.as_path(path)
    fields, data = folder.read(place)
    with blaming(place / manifest.NAME, "does not describe a model"), jax.core.eval_context():
        return SavedModel(place, fields, data)


@contextlib.contextmanager
def blaming(path: Path, cause: str) -> Iterator[None]:
    """For a file that has its checksum, but was written by another tool or version."""
    try:
        yield
    except (LoadError, MemoryError):
        raise
    except Exception as error:
        raise LoadError(f"{path} {cause} ({type(error).__name__}: {error!s:.300})") from error


def read_program(path: Path, fields: Manifest, data: dict[str, bytes], role: str) -> Module:
    versions = f"JAX {jax.__version__}; it was saved with JAX {fields['versions']['jax']}"
    with blaming(path / fields["files"][role]["name"], f"cannot be read by {versions}"):
        return Module(data[role], fields["constraints"])


class SavedModel:
    """A loaded model. Call it as the original, or `run` it by the names of its arrays."""

    def __init__(self, path: Path, fields: Manifest, data: dict[str, bytes]) -> None:
        self._path = path
        self._specs = [InputSpec(e["shape"], e["dtype"], e["name"]) for e in fields["inputs"]]
        self._outputs = [entry["name"] for entry in fields["outputs"]]
        self._taps = [entry["name"] for entry in fields["taps"]]
        self._parameters = {
            entry["name"]: collector(entry["value"], entry["name"])
            for entry in fields["parameters"]
        }
        is_flat = all("array" in entry["value"] for entry in fields["parameters"])
        self._arity = len(self._specs) if is_flat else None
        _check_runs_here(path, fields)
        with blaming(path / fields["files"]["weights"]["name"], "does not fit the manifest"):
            stored = weights.from_bytes(data.pop("weights"), fields["weights"])
        arrays = {name: jax.device_put(widths.exact(stored.pop(name))) for name in list(stored)}
        inputs = Inputs(self._specs, fields["constraints"])
        self._programs = {
            role: Program(read_program(path, fields, data, role), entry, arrays, inputs)
            for role, entry in fields["programs"].items()
        }
        if not widths.has_float64() and any(p.uses_float64() for p in self._programs.values()):
            raise LoadError(f"{path} computes in float64, which {jax.default_backend()} lacks")
        self._session = Session() if self._programs["program"].transitions else None
        for program in self._programs.values():
            values.builder(program.result)  # A bad recipe must not wait for its first call.
        self._call = self._runner(None)
        self._fetchers: dict[tuple[str, ...], Runner] = {}

    @property
    def input_spec(self) -> list[InputSpec]:
        """The spec of each of `input_names`."""
        return list(self._specs)

    @property
    def input_names(self) -> list[str]:
        return [str(spec.name) for spec in self._specs]

    @property
    def output_names(self) -> list[str]:
        return list(self._outputs)

    @property
    def tap_names(self) -> list[str]:
        return list(self._taps)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._arity and not kwargs:
            return self._call(args)
        names = list(self._parameters)
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(
                f"the saved model takes the arguments {names}, but got {len(args)} by position"
                + (f" and {list(kwargs)} by name" if kwargs else "")
            )
        arrays: list[Any] = []
        given = [*args, *(kwargs[name] for name in names[len(args) :])]
        for collect, value in zip(self._parameters.values(), given, strict=True):
            collect(value, arrays)
        return self._call(arrays)

    def run(self, feed: Mapping[str, Any], fetch: str | Iterable[str] | None = None) -> list[Any]:
        """Set each input by name, and give the named outputs and taps: by default all outputs."""
        names = self.input_names
        if not isinstance(feed, Mapping):
            raise TypeError(f"feed must be a dict with the keys {names}, not {type(feed).__name__}")
        if feed.keys() != set(names):
            unknown = [name for name in feed if name not in names]
            missing = [name for name in names if name not in feed]
            fault = f"unknown input {unknown[0]!r}" if unknown else f"no value for {missing[0]!r}"
            raise ValueError(f"{fault}; the inputs are {names}")
        fetch = [fetch] if isinstance(fetch, str) else self._outputs if fetch is None else fetch
        wanted = tuple(fetch)
        if wanted not in self._fetchers:
            self._fetchers[wanted] = self._fetcher(wanted)
        results: list[Any] = self._fetchers[wanted]([feed[name] for name in names])
        return results

    def _fetcher(self, wanted: tuple[str, ...]) -> Runner:
        for name in wanted:
            if name not in self._outputs and name not in self._taps:
                raise ValueError(
                    f"cannot fetch {name!r}; the outputs are {self._outputs} "
                    f"and the taps are {self._taps}"
                )
        return self._runner(wanted)

    def _runner(self, wanted: tuple[str, ...] | None) -> Runner:
        """For these outputs and taps, or for the result as the original returns it."""

        def choose(phase: int) -> tuple[Program, Recipe]:
            program = self._programs[manifest.role("program", phase)]
            if wanted is None:
                return program, program.result
            if not set(wanted) <= set(self._outputs):
                program = self._programs.get(manifest.role("taps", phase), program)
            return program, {"list": [program.named.get(n, {"missing": n}) for n in wanted]}

        if self._session is None:
            return Program.runner(*choose(0))
        return self._session.runner(lambda phase: Program.stepper(*choose(phase)))

    def reset(self) -> None:
        """Go back to the state at saving. Only a model saved with `stateful=True` leaves it."""
        if self._session is not None:
            self._session.reset()

    def __reduce__(self) -> Any:
        raise TypeError("a loaded model cannot be pickled or copied; load its folder again")

    def __repr__(self) -> str:
        return f"<saved model {self._path}: {self.input_names} -> {self._outputs}>"


def _check_runs_here(path: Path, fields: Manifest) -> None:
    if (platform := jax.export.default_export_platform()) not in fields["platforms"]:
        raise LoadError(f"{path} was saved for {fields['platforms']}, but JAX runs on {platform}")
    if fields["format_version"] > 1 or jax.enable_x64.value:
        return
    for entry in (e for key in ("inputs", "weights", "outputs", "taps") for e in fields[key]):
        if entry["dtype"] in _WIDE:
            raise LoadError(
                f"{path} has {entry['name']!r} in {entry['dtype']}, which needs JAX's 64-bit "
                "mode; set JAX_ENABLE_X64=1"
            )
