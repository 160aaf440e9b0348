"""The functions of the sweep. Each takes a matrix of 4 columns and any number of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import lax, nn, random
from jax.scipy import linalg, special, stats

W = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
KERNEL = np.random.default_rng(1).normal(size=(3, 4, 2)).astype(np.float32)
SOME = np.array([0, 3, -1, 1, 20])
FUNCTIONS = {}
REFUSED = {"numpy.cov", "numpy.corrcoef", "numpy.vander(vector)"}
"""JAX needs their sizes as Python integers."""


def add(module, names, use=lambda f, x: f(x), suffix=""):
    for name in names.split():
        label = f"{module.__name__.removeprefix('jax.')}.{name}{suffix}"
        FUNCTIONS[label] = functools.partial(use, getattr(module, name))


def key():
    return random.key(7)


def labels(x):
    return x.argmax(1)


def gram(x):
    return x @ x.T + 3 * jnp.eye(x.shape[0])


add(
    jnp,
    """abs arctan arcsinh cbrt ceil cos cosh deg2rad exp exp2 expm1 floor i0 isfinite isnan negative
    rint sign signbit sin sinc sinh square tan tanh trunc nan_to_num round frexp modf""",
)
add(jnp, "arccos arcsin arctanh log log10 log1p log2 sqrt", lambda f, x: f(nn.sigmoid(x)))
add(
    jnp,
    """add arctan2 copysign divide equal floor_divide fmax fmod greater heaviside hypot isclose
    less_equal logaddexp logaddexp2 maximum minimum multiply remainder subtract allclose""",
    lambda f, x: f(x, W[0] + x.sum()),
)
REDUCTIONS = """all any argmax argmin count_nonzero max mean median min nanmax nanmean nanstd nansum
    prod ptp std sum var average cumsum cumprod nancumsum sort argsort flip"""
add(jnp, REDUCTIONS, lambda f, x: f(x, axis=0))
add(jnp, "argmax max mean std sum cumsum median", suffix="(all)")
add(jnp, "argmin cumprod max sort var", lambda f, x: f(x, axis=1), "(rows)")
add(
    jnp,
    """ravel transpose tril triu diagonal trace diff fliplr flipud rot90 ones_like atleast_3d
    ediff1d trapezoid cov corrcoef gradient unwrap squeeze diag""",
)
add(jnp, "diag vander diagflat", lambda f, x: f(x[:, 0]), "(vector)")
add(jnp, "concatenate stack vstack hstack dstack column_stack", lambda f, x: f([x, 2 * x]))
add(jnp, "dot matmul inner kron", lambda f, x: f(x, W))
add(jnp, "vdot outer tensordot append array_equal", lambda f, x: f(x, jnp.sin(x)))
add(jnp, "convolve correlate", lambda f, x: f(x[:, 0], W[0, :3]))
add(jnp, "unique nonzero argwhere flatnonzero", lambda f, x: f(jnp.round(x[:, 0])))
add(jnp.linalg, "norm matrix_transpose vector_norm")
add(jnp.linalg, "cholesky inv slogdet", lambda f, x: f(gram(x)))
# JAX fails to differentiate the determinant of an empty matrix, even in a case that is not taken.
add(jnp.linalg, "det", lambda f, x: f(gram(jnp.vstack([W[:1], x]))))
add(jnp.linalg, "eigvalsh", lambda f, x: f(x[:, :, None] * x[:, None] + np.diag(W[0])))
add(jnp.fft, "fft rfft", lambda f, x: jnp.abs(f(x)))
add(
    nn,
    """celu elu gelu glu hard_sigmoid hard_tanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid
    silu soft_sign softplus squareplus""",
)
add(nn, "softmax log_softmax logsumexp standardize", lambda f, x: f(x, axis=0))
add(special, "erf erfc expit ndtr log_ndtr")
add(special, "digamma gammaln entr", lambda f, x: f(1 + x * x))
add(special, "gammainc xlogy", lambda f, x: f(2.0, 1 + x * x))
add(lax, "cummax cummin cumlogsumexp cumsum", lambda f, x: f(x, axis=0, reverse=True))
add(random, "normal uniform gumbel exponential bits", lambda f, x: x * f(key(), x.shape))
add(random, "normal bernoulli", lambda f, x: x.T * f(key(), shape=x.T.shape), "(columns)")


@jax.custom_vjp
def halving_gradient(x):
    return x * x.mean()


halving_gradient.defvjp(lambda x: (x * x.mean(), x), lambda x, g: (g / 2 + x.sum(),))


def running(x, reverse):
    return lax.scan(lambda c, row: (jnp.tanh(c @ W + row),) * 2, W[0], x, reverse=reverse)


FUNCTIONS |= {
    "numpy.where": lambda x: jnp.where(x > 0, x, x.mean()),
    "numpy.clip": lambda x: jnp.clip(x, -0.5, x.sum() ** 2),
    "numpy.select": lambda x: jnp.select([x > 1, x < 0], [x, -x], 3.0),
    "numpy.power": lambda x: jnp.abs(x) ** x.mean(),
    "numpy.reshape": lambda x: x.T.reshape(-1, 2),
    "numpy.reshape(heads)": lambda x: x.reshape(x.shape[0], 2, 2).transpose(1, 0, 2),
    "numpy.reshape(square)": lambda x: (x @ x.T).reshape(-1).cumsum(),
    "numpy.concatenate(fixed)": lambda x: jnp.concatenate([W, x, W[:1], x]),
    "numpy.split": lambda x: jnp.split(jnp.concatenate([x, -x]), 2),
    "numpy.unstack": lambda x: jnp.unstack(x, axis=1),
    "numpy.tile": lambda x: jnp.tile(x, (2, 2)),
    "numpy.repeat": lambda x: jnp.repeat(x, 3, axis=0),
    "numpy.repeat(counts)": lambda x: jnp.repeat(x, labels(x), axis=0),
    "numpy.roll": lambda x: jnp.roll(x, 2, axis=0),
    "numpy.pad": lambda x: jnp.pad(x, ((2, 1), (0, 1)), constant_values=x.sum()),
    "numpy.pad(edge)": lambda x: jnp.pad(x, ((1, 2), (0, 0)), mode="edge"),
    "numpy.broadcast_to": lambda x: jnp.broadcast_to(x.sum(0), (2, *x.shape)),
    "numpy.einsum": lambda x: jnp.einsum("ia,ja,jb->ib", x, x, x),
    "numpy.cross": lambda x: jnp.cross(x[:, :3], x[:, 1:]),
    "numpy.meshgrid": lambda x: jnp.meshgrid(x[:, 0], x[:, 1]),
    "numpy.arange": lambda x: x * jnp.arange(x.shape[0])[:, None],
    "numpy.linspace": lambda x: x[:, 0] * jnp.linspace(0.0, 2.0, x.shape[0]),
    "numpy.eye": gram,
    "numpy.tri": lambda x: jnp.tri(x.shape[0]) @ x,
    "numpy.take": lambda x: jnp.take(x, SOME, axis=0, fill_value=5.0),
    "numpy.take_along_axis": lambda x: jnp.take_along_axis(x, labels(x)[:, None], 1),
    "numpy.take_along_axis(down)": lambda x: jnp.take_along_axis(x, x.argsort(0), 0),
    "numpy.quantile": lambda x: jnp.quantile(x, 0.3, axis=0),
    "numpy.bincount": lambda x: jnp.bincount(labels(x), x[:, 0], length=4),
    "numpy.histogram": lambda x: jnp.histogram(x[:, 0], np.linspace(-2, 2, 5))[0],
    "numpy.isin": lambda x: jnp.isin(np.arange(4), labels(x)),
    "numpy.searchsorted": lambda x: jnp.searchsorted(jnp.sort(x[:, 0]), W[0]),
    "numpy.searchsorted(values)": lambda x: jnp.searchsorted(np.sort(W[0]), x),
    "numpy.interp": lambda x: jnp.interp(W[0], jnp.sort(x[:, 0]), x[:, 1]),
    "numpy.polyval": lambda x: jnp.polyval(W[0], x),
    "numpy.lexsort": lambda x: jnp.lexsort((x[:, 0], labels(x))),
    "numpy.compress": lambda x: jnp.compress(x[:, 0] > 0, x, axis=0),
    "numpy.linalg.solve": lambda x: jnp.linalg.solve(gram(x), x),
    "scipy.linalg.solve_triangular": lambda x: linalg.solve_triangular(gram(x), x),
    "scipy.stats.norm.logpdf": lambda x: stats.norm.logpdf(x, x.sum(), 2.0),
    "index.first": lambda x: x[0],
    "index.last": lambda x: x[-1],
    "index.clamped": lambda x: x[SOME],
    "index.neighbours": lambda x: x[1:] - x[:-1],
    "index.head": lambda x: x[:3],
    "index.tail": lambda x: x[-3:],
    "index.strided": lambda x: x[1::2, ::-1],
    "index.reversed": lambda x: x[::-1],
    "index.pairs": lambda x: x[jnp.arange(x.shape[0]), labels(x)],
    "index.table": lambda x: jnp.asarray(W)[labels(x)] * x,
    "index.prefix_of_table": lambda x: jnp.tile(W, (3, 1))[: x.shape[0]] * x,
    "index.mask": lambda x: x[x > 0],
    "index.mask(rows)": lambda x: x[x[:, 0] > 0, 1:],
    "at.set": lambda x: x.at[2].set(x.sum()),
    "at.set(last)": lambda x: x.at[-1, 1:].set(W[0, 1:]),
    "at.set(slice)": lambda x: x.at[1:].set(x[:-1]),
    "at.set(prefix)": lambda x: jnp.ones((12, 4)).at[: x.shape[0]].set(x),
    "at.set(mask)": lambda x: x.at[x > 0].set(x[x > 0] ** 2),
    "at.add": lambda x: jnp.asarray(W).at[labels(x)].add(x),
    "at.add(some)": lambda x: x.at[SOME].add(1.0),
    "at.add(columns)": lambda x: x.at[1:, SOME[:2]].add(x[:-1, :2]),
    "at.multiply": lambda x: x.at[1:].multiply(x[:-1], unique_indices=True),
    "at.max": lambda x: jnp.asarray(W).at[labels(x)].max(x),
    "ops.segment_sum": lambda x: jax.ops.segment_sum(x, labels(x), 4),
    "nn.one_hot": lambda x: nn.one_hot(labels(x), 4) * x,
    "nn.dot_product_attention": lambda x: nn.dot_product_attention(
        *[x.reshape(-1, 2, 2)] * 3, is_causal=True
    ),
    "lax.top_k": lambda x: lax.top_k(x.T, 2),
    "lax.sort_key_val": lambda x: lax.sort_key_val(x[:, 0], x[:, 1]),
    "lax.pad": lambda x: lax.pad(x, 2.0, ((1, 2, 1), (0, 0, 0))),
    "lax.slice_in_dim": lambda x: lax.slice_in_dim(x, 1, None, 2),
    "lax.dynamic_slice": lambda x: lax.dynamic_slice(x, (labels(x).sum(), 1), (2, 2)),
    "lax.dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, W[:1], (9, 0)),
    "lax.reduce": lambda x: lax.reduce(x, 0.5 * 0, lambda a, b: a + b + a * b * 0, (0,)),
    "lax.conv": lambda x: lax.conv_general_dilated(
        x[None], KERNEL, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "lax.conv_transpose": lambda x: lax.conv_transpose(x[None], KERNEL, (2,), "SAME"),
    "lax.reduce_window": lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME"),
    "lax.scan": functools.partial(running, reverse=False),
    "lax.scan(reverse)": functools.partial(running, reverse=True),
    "lax.map": lambda x: lax.map(lambda column: column - column.sum(), x.T),
    "lax.cond": lambda x: lax.cond(x.sum() > 0, lambda: x / x.sum(), lambda: x[::-1]),
    "lax.fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) + y.sum(), x),
    "lax.while_loop": lambda x: lax.while_loop(
        lambda y: jnp.abs(y).sum() > 1, lambda y: y / 2, lax.stop_gradient(x)
    ),
    "random.categorical": lambda x: random.categorical(key(), x.T),
    "random.randint": lambda x: random.randint(key(), (3,), 0, x.shape[0]),
    "random.split": lambda x: jax.vmap(random.normal)(random.split(key(), x.shape[0])),
    "jax.vmap": lambda x: jax.vmap(lambda row: jnp.outer(row, x.sum(0)))(x),
    "jax.checkpoint": jax.checkpoint(lambda x: jnp.sin(x) * x.sum()),
    "jax.custom_vjp": halving_gradient,
    "jax.grad": jax.grad(lambda x: nn.softmax(x @ x.T).var() + jnp.sort(x, 0)[::2].sum()),
    "jax.grad(mask)": jax.grad(lambda x: jnp.log(x[x > 0]).sum() ** 2),
    "optax.cross_entropy": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, labels(-x)),
    "optax.binary_cross_entropy": lambda x: optax.sigmoid_binary_cross_entropy(x, x > 1),
    "optax.huber_loss": lambda x: optax.huber_loss(x, x[::-1]),
    "optax.cosine_similarity": lambda x: optax.cosine_similarity(x, x + 1),
}


def layer(name, make, use=lambda module, x: module(x)):
    """The layer is made anew for each call, so that its state and its keys start the same."""
    FUNCTIONS[f"flax.{name}"] = lambda x: use(make(nnx.Rngs(0)), x)


def attend(attention, x):
    return attention(x[None], mask=nnx.make_causal_mask(x[None, :, 0]))


layer("Linear", lambda rngs: nnx.Linear(4, 3, rngs=rngs))
layer("LayerNorm", lambda rngs: nnx.LayerNorm(4, rngs=rngs))
layer("RMSNorm", lambda rngs: nnx.RMSNorm(4, rngs=rngs))
layer("GroupNorm", lambda rngs: nnx.GroupNorm(4, 2, rngs=rngs), lambda m, x: m(x[None]))
layer("BatchNorm", lambda rngs: nnx.BatchNorm(4, rngs=rngs), lambda m, x: (m(x), m.mean[...]))
layer("Dropout", lambda rngs: nnx.Dropout(0.5, rngs=rngs))
layer("Embed", lambda rngs: nnx.Embed(4, 4, rngs=rngs), lambda m, x: m(labels(x)) * x)
layer("Conv", lambda rngs: nnx.Conv(4, 2, 3, rngs=rngs))
layer("Conv(causal)", lambda rngs: nnx.Conv(4, 2, 3, 2, padding="CAUSAL", rngs=rngs))
layer("ConvTranspose", lambda rngs: nnx.ConvTranspose(4, 2, 3, 2, rngs=rngs))
layer("Attention", lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs), attend)
layer("LSTM", lambda rngs: nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs)), lambda m, x: m(x[None]))
layer("GRU", lambda rngs: nnx.RNN(nnx.GRUCell(4, 3, rngs=rngs)), lambda m, x: m(x[None]))
FUNCTIONS |= {
    "flax.avg_pool": lambda x: nnx.avg_pool(x, (2,), (2,), "SAME"),
    "flax.max_pool": lambda x: nnx.max_pool(x, (2,), (2,)),
    "flax.linen.Dense": lambda x: linen.Dense(4).apply({"params": {"kernel": W, "bias": W[0]}}, x),
}
