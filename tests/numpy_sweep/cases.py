"""What the sweep runs. A case is an expression, or statements that end in one, on named operands.

A word in braces is drawn from `CHOICES`, once for each time that it appears.
"""

from dataclasses import dataclass

from dy2st.libraries.numpy.kernels import KERNELS
from tests.numpy_sweep.operands import DTYPES, EXTREME, SPECIAL, TAME, TIES

CHOICES = {
    "axis": ["0", "-1", "1"],
    "axes": ["None", "0", "-1", "(0, 1)", "(-1, 0)"],
    "one": ["None", "0", "-1"],
    "flag": ["True", "False"],
    # What NumPy makes of a float beyond uint32 depends on its place in the array.
    "dtype": [f"np.{name}" for names in DTYPES.values() for name in names if name != "uint32"],
    "real": ["np.float32", "np.float64"],
    "wide": ["np.float64", "np.int64", "np.complex128"],
    "n": ["-2", "-1", "0", "1", "2"],
    "count": ["0", "1", "2", "3"],
    "number": "0 1 2 3 -1 7 49 300 -129 2**31 2**63 2**70 0.5 -1.5 3.0 1e30 True 2j".split(),
    "right": ["b", "b", "s", "k", "f", "{number}", "{number}", "[1]", "np.int8(3)"],
    "scalar": ["s", "k", "f", "1", "0.5"],
    "order": ["'C'", "'F'"],
    "mode": ["'full'", "'same'", "'valid'"],
    "scaling": ["None", "'ortho'", "'forward'"],
}


@dataclass
class Family:
    """Cases that suit the same dtypes and data."""

    cases: list[str]
    kinds: str = "biufffc"
    modes: tuple[str, ...] = (TAME, TIES, SPECIAL, EXTREME)
    ulps: int = 0
    """How far floats may be off, in units of the last place."""
    cancels: bool = False
    """Whether terms may cancel, so that the error is measured against their size."""
    may_be_empty: bool = True


def lines(text):
    return [line.strip() for row in text.strip().splitlines() for line in row.split(" ¦ ")]


def each(names, *patterns):
    return [pattern.replace("NAME", name) for name in names.split() for pattern in patterns]


_EXACT = """add subtract negative positive equal not_equal less less_equal greater greater_equal
    isnan isinf isfinite logical_and logical_or logical_xor logical_not maximum minimum fmax fmin
    floor ceil trunc rint fabs copysign signbit sign conjugate bitwise_and bitwise_or bitwise_xor
    invert left_shift right_shift bitwise_count gcd lcm heaviside fmod""".split()


def _ufuncs(is_exact):
    chosen = [ufunc for ufunc in KERNELS if (ufunc.__name__ in _EXACT) == is_exact]
    chosen = [ufunc for ufunc in chosen if not ufunc.__name__.startswith("logaddexp")]
    return [f"np.{u.__name__}({'a' if u.nin == 1 else 'a, {right}'})" for u in chosen]


_NO_HUGE = (TAME, TIES, SPECIAL)
FAMILIES = {
    "exact ufuncs": Family(_ufuncs(True)),
    "rounded ufuncs": Family(_ufuncs(False), ulps=64),
    "operators": Family(
        each("+ - * / // % << >> & | ^ == != < <= > >=", "a NAME {right}", "{right} NAME a")
        + each("+ - * / // % << >> & | ^", "x = a.copy(); x NAME= {right}; x")
        + lines("-a ¦ +a ¦ ~a ¦ abs(a) ¦ divmod(a, {right}) ¦ s + {right} ¦ k * s ¦ s / f ¦ s in a")
        + lines("a / 49 ¦ a / b / s ¦ (a + 1e9) - 1e9 ¦ a * 3.3 * 7.1 ¦ np.add(k, f)"),
        kinds="biuiufff",
    ),
    "powers": Family(
        lines("""
        a ** {right} ¦ {right} ** a ¦ a ** 2 ¦ a ** 0.5 ¦ a ** -1 ¦ a ** 70 ¦ s ** 0.5
        x = a.copy(); x **= {right}; x ¦ np.log(np.exp(a * 100)) > 1e30 ¦ a * b ¦ a / b
        np.add(a, b, dtype={wide}) ¦ np.multiply.outer(v, w) ¦ np.less.outer(m, k)
        x = a.copy(); np.multiply(a, b, x); x ¦ x = a.copy(); np.add(a, b, out=x, where=mask); x
        np.angle(a, deg={flag})
        """),
        kinds="iufffc",
        ulps=64,
    ),
    "conversions": Family(
        each("array asarray asanyarray ascontiguousarray asfortranarray", "np.NAME(a, {wide})")
        + each("zeros ones", "np.NAME_like(a)", "np.NAME_like(a, dtype={dtype})")
        + [f"{name}({{right}})" for name in dict.fromkeys(CHOICES["dtype"])]
        + lines("""
        a.astype({dtype}) ¦ a.astype({dtype}, copy=False) ¦ np.astype(a, {dtype}) ¦ s.astype(int)
        np.array([s, k, f]) ¦ np.array([[k, 1], [2, s]], {dtype}) ¦ np.array([v, w])
        np.array(f, {dtype}) ¦ np.array(a, copy=True, order={order}, ndmin={count})
        np.copy(a) ¦ a.copy({order}) ¦ np.empty_like(a).shape ¦ np.full((2, 1), {right})
        np.full(3, k, {dtype}) ¦ np.full_like(a, {right}) ¦ np.full_like(a, s, dtype={dtype})
        np.where(a, b, {right}) ¦ np.where(mask, {right}, a) ¦ np.real(a) ¦ np.imag(a) ¦ a.conj()
        np.clip(a, {right}, {right}) ¦ np.clip(a, None, k) ¦ a.clip(max=300) ¦ a.clip(min=-k)
        np.round(a) ¦ np.around(a, {n}) ¦ a.round(decimals=1) ¦ np.nan_to_num(a)
        np.nan_to_num(a, copy=True, nan=1, posinf=2, neginf=-2) ¦ np.array_equal(a, b)
        np.array_equal(a, a, equal_nan={flag}) ¦ np.select([mask, a > 1], [a, b], {count})
        np.isin(a, w) ¦ np.isin(v, [1, 2], invert=True) ¦ np.isclose(a, {right})
        np.isclose(a, b, rtol=0.3, atol=0.2, equal_nan=True) ¦ np.allclose(a, a)
        np.allclose(a, b, rtol=0.3, atol=9.1, equal_nan=True) ¦ v.copy().view(np.uint8)
        np.uint32(np.nan_to_num(f).clip(-9, 4e9))
        """),
        kinds="biuiufff",
    ),
    "reductions": Family(
        each("sum prod max min all any", "np.NAME(t, {axes}, keepdims={flag})", "a.NAME()")
        + each("sum prod max min", "m.NAME(0, initial={count}, where=v > 0)")
        + each("all any", "np.NAME(a, where=mask)")
        + each("sum prod cumsum cumprod", "np.NAME(m, {one}, {wide})")
        + each("argmax argmin", "np.NAME(m, {one}, keepdims={flag})", "a.NAME()")
        + each("cumsum cumprod", "a.NAME()", "np.NAME(t, axis={axis})")
        + each(
            "nansum nanprod nanmax nanmin ptp count_nonzero", "np.NAME(t, {axes}, keepdims={flag})"
        )
        + each(
            "add multiply maximum minimum logical_or",
            "np.NAME.reduce(m)",
            "np.NAME.accumulate(m, {axis})",
        )
        + lines("""
        np.add.reduce(t, {axes}, {wide}, keepdims=True) ¦ np.trace(sq) ¦ t.trace({n}, 1, 2)
        np.sum([s, k]) ¦ s.sum() ¦ x = v.copy(); np.max(m, axis=0, out=x); x
        """),
        modes=_NO_HUGE,
        ulps=16,
        cancels=True,
    ),
    "statistics": Family(
        each("mean nanmean median average", "np.NAME(t, {axes}, keepdims={flag})", "np.NAME(a)")
        + each("var std nanvar nanstd", "np.NAME(t, {axes}, ddof={count}, keepdims={flag})")
        + lines("""
        a.mean() ¦ a.std() ¦ m.var(0) ¦ m.mean(0, {real}) ¦ np.average(v, weights=w)
        np.average(m, 1, w, keepdims={flag}) ¦ np.quantile(a, 0.3) ¦ np.percentile(v, 50)
        np.quantile(t, [0.0, 0.8, 1.0], {axes}, keepdims={flag})
        np.percentile(m, [10, 75], {axis}, keepdims={flag}) ¦ np.cov(m) ¦ np.cov(v, w)
        np.cov(m, rowvar={flag}, bias={flag}) ¦ np.cov(m, ddof={count}) ¦ np.corrcoef(m)
        np.corrcoef(v, w, rowvar={flag})
        """),
        modes=_NO_HUGE,
        ulps=64,
        cancels=True,
    ),
    "arranging": Family(
        each("atleast_1d atleast_2d atleast_3d ravel transpose squeeze flip", "np.NAME(a)")
        + each("fliplr flipud matrix_transpose diag tril triu diagonal rot90", "np.NAME(m)")
        + each("diag tril triu rot90", "np.NAME(m, k={n})")
        + each("vstack hstack dstack column_stack stack concatenate", "np.NAME([v, w])")
        + each("vstack hstack dstack column_stack stack", "np.NAME(m)", "np.NAME(t)")
        + ["np.stack(t, {axis})", "np.concatenate(t, {one})"]
        + each("edge reflect symmetric wrap constant", "np.pad(m, ({count}, 1), 'NAME')")
        + each("hsplit vsplit dsplit", "np.NAME(t, [1])")
        + lines("""
        a.reshape(-1) ¦ t.reshape(2, -1, order={order}) ¦ np.reshape(t, (-1, 2), {order}) ¦ a.T
        t.ravel({order}) ¦ t.flatten() ¦ t.transpose(1, 0, 2) ¦ np.transpose(t, (2, 0, -2))
        t.swapaxes(0, -1) ¦ np.moveaxis(t, 0, -1) ¦ m[:1].squeeze(0) ¦ np.expand_dims(a, 0)
        np.broadcast_to(v, (2, len(v))) ¦ np.flip(t, {axes}) ¦ t.diagonal({n}, 2, 1) ¦ np.diag(v)
        np.roll(t, {n}, {axes}) ¦ np.roll(v, i) ¦ np.repeat(m, {count}, {one}) ¦ t.repeat([2, 0], 0)
        np.tile(a, (2, {count})) ¦ np.concatenate([m, m], {one}) ¦ np.concatenate(t)
        np.concatenate((v, [k]), dtype=np.complex128) ¦ np.stack([a, a], -1, dtype=np.complex128)
        np.append(a, {right}) ¦ np.append(m, [w], axis=0) ¦ np.block([[m, m], [w, w]])
        np.split(t, 2) ¦ np.split(m, [1, -1], axis=1) ¦ np.array_split(v, 3) ¦ np.hstack([s, v, 1])
        np.r_[s, v, 1] ¦ np.c_[m.T, w] ¦ np.copy(m.T, 'K', True) ¦ np.unstack(m, axis={axis})
        np.pad(v, 2, constant_values=s) ¦ np.meshgrid(v, w) ¦ np.meshgrid(v, w, indexing='ij')
        np.delete(m, 0, axis={axis}) ¦ np.resize(a, (2, 3)) ¦ np.rollaxis(t, 2)
        np.diagflat(v, {n})
        np.lib.stride_tricks.sliding_window_view(v, 1) ¦ np.fft.fftshift(m) ¦ np.fft.ifftshift(m, 0)
        """),
        modes=(TAME, SPECIAL),
    ),
    "indexing": Family(
        each(
            "i idx 0 -1 1:, ::-1 ::2 None ... [0,0,-1] (i,) [i,0] ...,None range(1)",
            "v[NAME]",
            "x = v.copy(); x[NAME] = {scalar}; x",
        )
        + each(
            ":,i 0,i ...,idx :,idx[:,None] -1,1:,i :,::-2,i 1,:,idx [0,1],None,0 :,:,w>0,None",
            "x = t.copy(); x[NAME] = s; x",
        )
        + each(":,0,i ...,idx 1,::2,i [0,1],:,i [True,False] None,0,...,i", "t[NAME]")
        + lines("""
        x = v.copy(); x[idx] = idx; x ¦ x = m.copy(); x[:] = w; x ¦ x = v.copy(); x[:] = w[None]; x
        x = a.copy(); x[mask] = {scalar}; x ¦ x = m.T.copy(); x[w > 0] = m[:, 0]; x
        x = m.copy(); x[:, w > 0] = 1; x ¦ x = a.copy(); x.fill(k); x ¦ x = v.copy(); x[idx] += 1; x
        x = m.copy(); np.fill_diagonal(x, s); x ¦ x = v.copy(); np.add.at(x, idx, v[0]); x
        x = v.copy(); np.maximum.at(x, idx, v[idx]); x ¦ np.take(v, idx) ¦ m.take(i, axis=1)
        np.take_along_axis(m, idx[None], axis=1) ¦ np.unravel_index(idx, (2, 2))
        """),
        modes=(TAME, TIES, SPECIAL),
        kinds="biiuff",
    ),
    "products": Family(
        each("matmul dot inner vecdot", "np.NAME(m, w)")
        + each("vdot outer kron dot", "np.NAME(v, w)")
        + lines("""
        m @ sq ¦ t @ w ¦ m.dot(sq) ¦ np.dot(a, s) ¦ np.dot(t, sq) ¦ np.kron(m, sq) ¦ np.dot(k, v)
        np.cross(np.resize(v, 3), np.resize(w, 3)) ¦ np.tensordot(t, m) ¦ np.tensordot(m, w, 1)
        np.einsum('ij,j->i', m, w) ¦ np.einsum('ii', sq) ¦ np.einsum('...j,kj', t, m, optimize=True)
        np.linalg.multi_dot([m, sq, v]) ¦ np.convolve(v, w[:2], {mode})
        np.convolve(v[:2], w, {mode})
        np.correlate(v, w[:2], {mode}) ¦ np.correlate(v[:2], w, {mode}) ¦ np.polyval(v, b)
        np.linalg.norm(a) ¦ np.linalg.norm(v, {count}) ¦ np.linalg.norm(m, np.inf, 1, {flag})
        np.linalg.norm(m, 1) ¦ np.linalg.norm(t, -np.inf, (2, 1), {flag}) ¦ np.linalg.norm(m, 'fro')
        """),
        modes=(TAME, TIES),
        ulps=32,
        cancels=True,
    ),
    "linear algebra": Family(
        each("inv det slogdet eigvalsh", "np.linalg.NAME(sq)")
        + each("fft ifft rfft irfft", "np.fft.NAME(m)", "np.fft.NAME(m, 4, {axis}, {scaling})")
        + each("fft ifft rfft irfft", "np.fft.NAME2(t, norm={scaling})", "np.fft.NAMEn(t)")
        + lines("""
        np.linalg.inv(sq * (v > 0)) ¦ np.linalg.solve(sq, w) ¦ np.linalg.solve(sq, t.mT)
        np.linalg.cholesky(spd, upper={flag}) ¦ np.linalg.eigvalsh(sq, 'U') ¦ np.linalg.det(sq * 0)
        np.linalg.inv([[f, 9], [k, f * 0 + 7]]) ¦ np.linalg.inv(sq > 10)
        np.linalg.matrix_power(sq, {n}) ¦ np.linalg.norm(m, 2) ¦ np.linalg.norm(m, 'nuc')
        scipy.linalg.cholesky(spd, lower={flag}) ¦ scipy.linalg.norm(v) ¦ x = m.copy(); x @= sq; x
        """),
        kinds="iffffc",
        modes=(TAME, TIES),
        ulps=256,
        cancels=True,
        may_be_empty=False,
    ),
    "ordering": Family(
        lines("""
        np.sort(m, {one}) ¦ np.sort(v, kind='stable') ¦ x = m.copy(); x.sort({axis}, 'stable'); x
        np.argsort(m, {one}, 'stable') ¦ v.argsort(stable=True) ¦ np.argsort(m, {one})
        np.argsort(np.tile(v, 9), kind='heapsort') ¦ np.searchsorted(up, a)
        np.searchsorted(np.sort(np.resize(v, 37)), a, 'right')
        np.searchsorted(np.sort(np.resize(v, 64)), b) ¦ up.searchsorted({right}, 'right')
        np.bincount(idx % 3, minlength=3)
        np.bincount(idx, idx * 0.5, 9) ¦ np.diff(m, {count}, {axis})
        np.diff(v, prepend=-1, append=w)
        np.gradient(m) ¦ np.gradient(m, 0.5, axis={axis}) ¦ np.trapezoid(m, w) ¦ np.sinc(a)
        np.trapezoid(m, dx=f, axis={axis}) ¦ np.interp(a, up, up * up) ¦ np.interp(f, up, up, -1, s)
        np.linspace(i, 7, {count}, {flag}) ¦ np.linspace(up, 1.5, 4)
        np.logaddexp(a, b) ¦ np.logaddexp2(a, b)
        """)
        + each("expit log_expit erf erfc ndtr", "scipy.special.NAME(a)")
        + [
            "scipy.special.softmax(m, {one})",
            "scipy.special.logsumexp(t, {axes}, keepdims={flag})",
        ],
        kinds="biufff",
        modes=_NO_HUGE,
        ulps=64,
        cancels=True,
    ),
    "run-time sizes": Family(
        each("nonzero flatnonzero argwhere unique", "np.NAME(m)")
        + each("zeros ones eye", "np.NAME(abs(i) % 3, dtype={dtype})")
        + lines("""
        np.compress(w > 0, m, axis=1) ¦ np.extract(m > 0, m) ¦ np.unique(v, True, True, True, 0)
        np.arange(abs(i) % 4, dtype={wide}) ¦ np.repeat(idx, abs(idx) % 3, axis=0) ¦ v[w > 0]
        bool(v[v == v.max()][:1]) ¦ v[v == v.max()][:1].item()
        np.median(np.unique(v * 1.0), axis=0) ¦ np.argsort(np.unique(v * 1.0), axis=0)
        np.roll(np.unique(v * 1.0), {n}, axis=0)
        np.quantile(np.unique(v * 1.0), 0.5, axis=0) ¦ np.percentile(np.unique(v * 1.0), 50, axis=0)
        np.searchsorted(np.unique(v * 1.0), w * 1.0, side="right")
        """),
        kinds="biuff",
        modes=(TAME, TIES),
        may_be_empty=False,
    ),
    "fits and distances": Family(
        each("np.linalg scipy.linalg", "NAME.pinv(m)", "NAME.pinv(spd + 9 * np.eye(len(v)))")
        + each(
            "'euclidean' 'sqeuclidean' 'cityblock' 'minkowski'",
            "scipy.spatial.distance.cdist(m, sq, NAME)",
        )
        + lines("""
        np.linalg.pinv(t, 0.3) ¦ scipy.linalg.pinv(m, atol=0.7, rtol=0.1) ¦ np.linalg.pinv(m * 0)
        scipy.spatial.distance.cdist(m, m, 'minkowski', p=1) ¦ np.vander(v)
        np.vander(v, {count}, {flag})
        """),
        kinds="iffff",
        modes=(TAME,),
        ulps=4096,
        cancels=True,
    ),
    "on the host": Family(
        each("eigh qr svd matrix_rank", "np.linalg.NAME(sq)")
        + each("solve_triangular solve", "scipy.linalg.NAME(sq, v)")
        + lines("""
        np.argsort(v) ¦ np.argpartition(v, 0) ¦ np.histogram(a, 3) ¦ np.histogram(v, up)
        np.histogram(v, np.arange(3)) ¦ np.linalg.lstsq(sq, v)
        scipy.linalg.expm(sq / 30) ¦ scipy.special.gammaln(a)
        np.percentile(v, 50, method='nearest')
        x = v.copy(); np.put(x, idx, 1); x ¦ x = a.copy(); np.copyto(x, 1, where=mask); x
        np.subtract.reduce(m) ¦ np.frexp(a) ¦ np.insert(v, 0, s) ¦ np.choose(idx % 2, [1, 2])
        """),
        kinds="iff",
        modes=(TAME, TIES),
        may_be_empty=False,
    ),
}
