"""Statements that reach past 32-bit JAX code: exact numbers, NumPy, shapes, libraries, streams.

They work on the argument `w`, a `World`, and feed small integers and quarters back to the rest.
"""

from tests.generated.expressions import Expressions, Scope

FEATURES = ("numbers", "numpy", "shapes", "libraries", "streams")


class Surroundings(Expressions):
    features: tuple[str, ...] = ()

    def surrounding(self, s: Scope) -> str:
        whole, real = self.pick(*s.int_targets), self.pick(*s.float_targets)
        number, quarter = f"int({self.integer(s)})", f"float({self.real(s)})"
        return self.pick(*getattr(self, self.pick(*self.features))(whole, real, number, quarter))

    def numbers(self, whole, real, number, quarter):
        return [
            f"w.big = (w.big * 31 + {number}) % 1000000007",
            f"w.big += {number} * 3000000019",
            f"w.big = w.big // 3 ^ {number} << 33",
            f"w.big = max(w.big % 2**40, {number}) - 2**35",
            f"w.big = (w.big % 1000 + 2) ** ({number} % {self.pick(5, 5, 9)})",
            f"{whole} = w.big % 7",
            f"{whole} = (w.big > 2**31) + w.done",
            f"w.fine = w.fine * 0.1 + {quarter}",
            f"w.fine = math.sqrt(abs(w.fine) + {number} % 3) / 3",
            f"w.fine = round(1700000000.125 + {quarter}, 2) - 1700000000",
            f"w.done = {number} % 2 == 0 or w.done is False",
            f"{real} = ({quarter} + float(w.gain)) % 4.0",
        ]

    def numpy(self, whole, real, number, quarter):
        return [
            f"w.pixels[{number} % 3] = {number} % 256",
            f"w.pixels += np.uint8({number} % 200)",
            "w.pixels[1:] = w.pixels[:-1] * 3",
            f"{whole} = int(w.pixels.cumsum()[-1]) % 7",
            f"{whole} = int((w.pixels < {number} * 100).sum())",
            f"{whole} = int(np.argmax(w.stamps)) + int((w.stamps[1:] > w.stamps[:-1]).sum())",
            f"w.stamps[{number} % 3] += {quarter}",
            f"w.stamps = np.sort(w.stamps)[::-1] + {quarter}",
            f"{real} = float(w.stamps[2] - w.stamps[0]) % 4.0",
        ]

    def shapes(self, whole, real, number, quarter):
        return [
            f"{whole} = len(w.series[w.series > {quarter}]) % 7",
            f"{whole} = len(w.series) % 7",
            f"{real} = w.series[: {number} % 6].sum() % 4.0",
            f"{real} = (w.series[{number} % 3 :] * 2 + 1).sum() % 4.0",
            f"{real} = jnp.concatenate([v, w.series[w.series < {quarter}]]).max()",
            f"{real} = w.series[w.series > {quarter}].min()",
            f"{real} = jnp.sort(w.series)[::-1].cumsum()[-1] % 4.0",
            f"{real} = float(w.pixels[w.pixels > {number} * 40].sum() % 8)",
        ]

    def libraries(self, whole, real, number, quarter):
        return [
            f"{real} = w.layer(v * {quarter})[0] % 4.0",
            f"{real} = w.clip.update(v + {quarter}, ())[0].sum()",
            f"{real} = jax.vmap(lambda e: jnp.where(e > {quarter}, e, -e))(v).sum() % 4.0",
            f"{whole} = functools.reduce(operator.add, sorted([{number}, 2, k])[1:]) % 7",
            f"{whole} = math.floor({quarter}) % 7",
            f"w.recent.append({number} % 7); {whole} = sum(w.recent) % 7",
        ]

    def streams(self, whole, real, number, quarter):
        return [
            f"{whole} = int(w.random.integers(7))",
            "w.fine = w.random.normal() * 1.0",
            "w.pixels[:] = w.random.integers(256, size=3)",
        ]
