import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import dy2st

PACKAGE = Path(dy2st.__file__).parent
LAYERS = [
    "rewrite",
    "errors",
    "input_spec",
    "ir",
    "state",
    "staging",
    "runtime",
    "inspection",
    "function",
    "comparison",
    "export",
]
SIGNATURES = {
    "to_static": "target input_spec full_graph donate_argnames in_shardings out_shardings "
    "max_list_length",
    "save": "target path input_spec platforms constraints format max_list_length",
    "load": "path",
    "enable_to_static": "flag",
    "enable_to_static_guard": "flag",
    "not_to_static": "fn",
    "ignore_module": "modules",
    "convert": "fn",
    "compare": "fn args kwargs rtol atol grad",
    "assert_equivalent": "fn args kwargs rtol atol grad",
    "Print": "x message first_n summarize print_phase print_tensor_name print_tensor_type "
    "print_tensor_shape",
    "tap": "x name",
    "InputSpec": "shape dtype name",
    "Model": "network inputs labels",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("layer", [*LAYERS, "training"])
def test_imports_run_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    modules = {module for file in files for module in imports(file)}
    used = {module.split(".")[1] for module in modules if module.startswith("dy2st.")}
    allowed = LAYERS[: LAYERS.index(layer) + 1] if layer in LAYERS else [layer]
    assert files and used <= set(allowed)
    assert not any(module.startswith("jax._src") for module in modules)
    assert layer != "rewrite" or not any(module.startswith("jax") for module in modules)


def test_public_names():
    others = (
        "ConversionError FallbackWarning LoadError ProgramTranslator declarative "
        "Accuracy Metric DistributedBatchSampler Callback EarlyStopping ModelCheckpoint CSVLogger"
    )
    assert set(dy2st.__all__) == {*SIGNATURES, *others.split()}
    for name, parameters in SIGNATURES.items():
        assert list(inspect.signature(getattr(dy2st, name)).parameters) == parameters.split()


def test_import_loads_no_optional_package():
    code = "import sys, jax; old = {*sys.modules}; import dy2st; print(*{*sys.modules} - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"dy2st", "gast", "jax", "jaxlib", "numpy"}
