"""Writing a saved model's programs again with the installed JAX, without the model's source."""

from pathlib import Path

import jax

from dy2st.export import folder, lowering, manifest
from dy2st.export.loading import blaming, read_program
from dy2st.export.stablehlo import Module
from dy2st.export.summary import kernel_lines


def upgrade(path: Path) -> str:
    """Returns what to tell the user. After a failure or a kill the folder is as it was."""
    fields, data = folder.read(path)
    with blaming(path / manifest.NAME, "does not describe a model"):
        before, now = fields["versions"], manifest.versions("jax", "jaxlib")
        modules = {role: read_program(path, fields, data, role) for role in fields["programs"]}
        kernels = kernel_lines(modules.values())
        if now.items() <= before.items():
            return "\n".join([f"{path} is already written for JAX {now['jax']}", *kernels])
    for role, module in modules.items():
        with blaming(
            path / fields["files"][role]["name"], f"cannot be written for JAX {now['jax']}"
        ):
            data[role] = _written_again(module)
    contents = {key: value for key, value in fields.items() if key != "checksum"}
    versions = {"first_jax": before["jax"]} | before | now
    folder.write(path, contents | {"versions": versions}, data, replacing=fields)
    return "\n".join([f"Rewrote {path} from JAX {before['jax']} for JAX {now['jax']}", *kernels])


def _written_again(module: Module) -> bytes:
    contents = module.contents
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in contents.inputs]
    with lowering.without_source_paths(), jax.enable_x64(True):  # Or 64-bit inputs are narrowed.
        program = jax.jit(lambda *arrays: module(*arrays))
        exported = jax.export.export(program, platforms=contents.platforms)(*types)
        data = bytes(exported.serialize(vjp_order=int(contents.gradient is not None)))
    Module(data)  # It must be readable before it replaces anything.
    return data
