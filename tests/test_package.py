import ast
import collections
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse.csgraph

import dy2st

PACKAGE = Path(dy2st.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
LAYERS = [
    "rewrite",
    "errors",
    "input_spec",
    "ir",
    "host",
    "values",
    "state",
    "staging",
    "libraries",
    "runtime",
    "inspection",
    "function",
    "comparison",
    "export",
]
SIGNATURES = {
    "to_static": "target input_spec full_graph donate_argnames in_shardings out_shardings "
    "max_list_length",
    "save": "target path input_spec platforms constraints format max_list_length stateful",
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


def test_the_private_modules_that_records_name_are_in_this_jax():
    """They are never imported, so a rule would silently stop applying if JAX moved one."""
    text = "".join(path.read_text() for path in PACKAGE.glob("**/*.py"))
    prefixes = set(re.findall(r"_src\.(\w+)", text))
    modules = [module.name for module in pkgutil.iter_modules([f"{jax.__path__[0]}/_src"])]
    assert prefixes and not {p for p in prefixes if not any(m.startswith(p) for m in modules)}


def imported_modules(path):
    """The modules of dy2st that a file imports anywhere, for its types alone too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def test_no_import_circle_has_more_than_six_modules():
    # The package's own file names everything, and the trainer imports from it as a user would.
    names = [name for name in MODULES if name != "dy2st"]
    used = [set(imported_modules(MODULES[name])) for name in names]
    edges = [[name in modules for name in names] for modules in used]
    _, circles = scipy.sparse.csgraph.connected_components(np.array(edges), connection="strong")
    largest = collections.Counter(circles).most_common(1)[0][0]
    members = [name for name, circle in zip(names, circles, strict=True) if circle == largest]
    assert len(members) <= 6, members


def test_no_module_is_reached_by_its_name():
    """Looking one up would be an import that the tests above cannot see."""
    for name, path in MODULES.items():
        texts = [n.value for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.Constant]
        named = [t for t in texts if type(t) is str and t.startswith("dy2st.") and t in MODULES]
        assert not named, name


def test_each_class_has_a_docstring():
    nodes = [(name, n) for name, path in MODULES.items() for n in ast.parse(path.read_text()).body]
    classes = [(name, node) for name, node in nodes if isinstance(node, ast.ClassDef)]
    assert [f"{name}.{node.name}" for name, node in classes if not ast.get_docstring(node)] == []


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
