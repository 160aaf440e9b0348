"""`load`, and the model that it returns."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dy2st.export import folder, keys, manifest, values, weights
from dy2st.export.manifest import LoadError, Manifest
from dy2st.export.signature import Inputs, collector
from dy2st.export.stablehlo import Module
from dy2st.export.values import Recipe
from dy2st.host.conversions import known
from dy2st.input_spec import InputSpec
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.ir.primitives.host_call import Order, call_on_host

Runner = Callable[[Sequence[Any]], Any]

_KINDS = {"i": int, "u": int, "c": complex, "b": bool}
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
        arrays = {name: jax.device_put(stored.pop(name)) for name in list(stored)}
        inputs = Inputs(self._specs, fields["constraints"])
        self._programs = {
            role: _Program(read_program(path, fields, data, role), entry, arrays, inputs)
            for role, entry in fields["programs"].items()
        }
        self._call = self._programs["program"].runner(fields["programs"]["program"]["result"])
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
        program = self._programs["program" if set(wanted) <= set(self._outputs) else "taps"]
        return program.runner({"list": [program.named[name] for name in wanted]})

    def __reduce__(self) -> Any:
        raise TypeError("a loaded model cannot be pickled or copied; load its folder again")

    def __repr__(self) -> str:
        return f"<saved model {self._path}: {self.input_names} -> {self._outputs}>"


def _check_runs_here(path: Path, fields: Manifest) -> None:
    if (platform := jax.export.default_export_platform()) not in fields["platforms"]:
        raise LoadError(f"{path} was saved for {fields['platforms']}, but JAX runs on {platform}")
    for entry in (
        entry for key in ("inputs", "weights", "outputs", "taps") for entry in fields[key]
    ):
        if entry["dtype"] in _WIDE and not jax.enable_x64.value:
            raise LoadError(
                f"{path} has {entry['name']!r} in {entry['dtype']}, which needs JAX's 64-bit "
                "mode; set JAX_ENABLE_X64=1"
            )


class _Program:
    def __init__(
        self, module: Module, entry: dict[str, Any], arrays: dict[str, Any], inputs: Inputs
    ) -> None:
        self.named: dict[str, Recipe] = entry["named"]
        self._module, self._inputs, self._no_gradient = module, inputs, entry["no_gradient"]
        self._weights = tuple(arrays[name] for name in entry["weights"])
        self._errors = [values.error_builder(error) for error in entry["errors"]]
        self._error_slots = values.slots_of(entry["errors"]) | ({0} if self._errors else set())
        given = [(a.ndim, a.dtype) for a in self._weights] + [*map(keys.stored_form, inputs.specs)]
        if given != [(a.ndim, a.dtype) for a in module.contents.inputs]:
            raise ValueError("the program takes other arrays")
        if not values.slots_of(entry) <= set(range(len(module.contents.outputs))):
            raise ValueError("the program has fewer results")

    def runner(self, recipe: Recipe) -> Runner:
        """A function from the inputs to the recipe's value. XLA drops what that does not need."""
        build, stored, has_errors = values.builder(recipe), self._weights, bool(self._errors)
        needed = values.slots_of(recipe) | self._error_slots

        @jax.jit
        def saved_model(*arrays: Any) -> list[Any]:
            # This runs once per shape, so a warm call pays for no checks.
            inputs = arrays[len(stored) :]
            self._inputs.check([_as_given(array) for array in inputs])
            inputs = tuple(map(keys.stored, inputs, self._inputs.specs))
            results = self._apply(*arrays[: len(stored)], *inputs)
            return [result if slot in needed else None for slot, result in enumerate(results)]

        def run(inputs: Sequence[Any]) -> Any:
            inputs = self._inputs.taken(inputs)
            try:
                results = saved_model(*stored, *inputs)
            except (TypeError, ValueError) as error:
                failure = error
            else:
                if has_errors:
                    self._raise_if_failed(results)
                return build(results)
            self._inputs.check(inputs)  # JAX's own words for a string name no input.
            raise failure

        return run

    def _apply(self, *arrays: Any) -> Any:
        if self._no_gradient is None:
            return self._module(*arrays)

        def refuse(*_: Any) -> Any:
            raise TypeError(f"this model was saved without a derivative: {self._no_gradient}")

        call = jax.custom_jvp(lambda *arrays: self._module(*arrays))
        call.defjvp(refuse)
        return call(*arrays)

    def _raise_if_failed(self, results: list[Any]) -> None:
        code = results[0]
        if not isinstance(code, Tracer):
            if number := int(np.asarray(code)):
                raise self._errors[number - 1](results)
        elif runs_now():
            self._throw(*(np.asarray(known(results[slot])) for slot in sorted(self._error_slots)))
        else:
            arrays = [jax.lax.stop_gradient(results[slot]) for slot in sorted(self._error_slots)]
            call_on_host(self._throw, code != 0, arrays, Order.NONE)

    def _throw(self, *arrays: Any) -> None:
        results: Any = dict(zip(sorted(self._error_slots), arrays, strict=True))
        if number := int(results[0]):
            raise self._errors[number - 1](results)


def _as_given(value: Any) -> Any:
    """Inside `jit` a Python number has become a weakly typed array."""
    if isinstance(value, Tracer) and not value.shape and jax.typeof(value).weak_type:
        return _KINDS.get(value.dtype.kind, float)()
    return value
