"""dy2st: write ordinary Python, run it as one XLA program."""

import importlib
from typing import TYPE_CHECKING, Any

from dy2st.comparison.compare import assert_equivalent, compare
from dy2st.errors import ConversionError, FallbackWarning
from dy2st.function import derivative_rules as _derivative_rules  # noqa: F401
from dy2st.function.conversion import convert
from dy2st.function.decorator import to_static
from dy2st.function.switch import ProgramTranslator, enable_to_static, enable_to_static_guard
from dy2st.input_spec import InputSpec
from dy2st.inspection import Print, tap
from dy2st.state.provenance import ignore_module, not_to_static

if TYPE_CHECKING:
    from dy2st.export.loading import load
    from dy2st.export.manifest import LoadError
    from dy2st.export.saving import save
    from dy2st.training import (
        Accuracy,
        Callback,
        CSVLogger,
        DistributedBatchSampler,
        EarlyStopping,
        Metric,
        Model,
        ModelCheckpoint,
    )

declarative = to_static

# Imported on first use, so that `import dy2st` pays for neither saving nor training.
_LAZY = {
    "LoadError": "export.manifest",
    "load": "export.loading",
    "save": "export.saving",
    "Accuracy": "training",
    "CSVLogger": "training",
    "Callback": "training",
    "DistributedBatchSampler": "training",
    "EarlyStopping": "training",
    "Metric": "training",
    "Model": "training",
    "ModelCheckpoint": "training",
}

__all__ = [
    "Accuracy",
    "CSVLogger",
    "Callback",
    "ConversionError",
    "DistributedBatchSampler",
    "EarlyStopping",
    "FallbackWarning",
    "InputSpec",
    "LoadError",
    "Metric",
    "Model",
    "ModelCheckpoint",
    "Print",
    "ProgramTranslator",
    "assert_equivalent",
    "compare",
    "convert",
    "declarative",
    "enable_to_static",
    "enable_to_static_guard",
    "ignore_module",
    "load",
    "not_to_static",
    "save",
    "tap",
    "to_static",
]

if not TYPE_CHECKING:  # Seen by a type checker, it would make any misspelt name pass.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'dy2st' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"dy2st.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
