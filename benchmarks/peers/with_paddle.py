"""The workloads under `paddle.jit.to_static`, in its default mode.

`full_graph=True` stages the loops that branch on tensors, but in Paddle 3.3.1 that is slower
and gives wrong results for both of them.
"""

import harness
import paddle
from harness import MAX_ITERS, TOLERANCE


def lstm(params, xs):
    T, batch, _ = xs.shape
    h = paddle.zeros((batch, params["wh"].shape[0]))
    c = paddle.zeros_like(h)
    outputs = []
    for t in range(T):
        gates = xs[t] @ params["wx"] + h @ params["wh"] + params["b"]
        i, f, g, o = paddle.split(gates, 4, axis=-1)
        c = paddle.sigmoid(f) * c + paddle.sigmoid(i) * paddle.tanh(g)
        h = paddle.sigmoid(o) * paddle.tanh(c)
        outputs.append(h)
    return paddle.stack(outputs), (h, c)


def conjugate_gradient(a, b):
    x = paddle.zeros_like(b)
    r = p = b
    rs = r @ r
    for i in range(MAX_ITERS):  # noqa: B007
        ap = a @ p
        alpha = rs / (p @ ap)
        x = x + alpha * p
        r = r - alpha * ap
        rs_new = r @ r
        if paddle.sqrt(rs_new) < TOLERANCE:
            break
        p = r + (rs_new / rs) * p
        rs = rs_new
    return x, i + 1


def collatz(starts):
    best_start = best_steps = total = 0
    for start in starts:
        n, steps = start, 0
        while n != 1:
            if n % 2 == 0:
                n = n // 2
            else:
                n = 3 * n + 1
            steps += 1
        total += steps
        if steps > best_steps:
            best_start, best_steps = start, steps
    return best_start, best_steps, total


_FALLBACK = "unchanged, but its branches on tensors run in Python"
NOTES = {lstm: "unchanged, and unrolled", conjugate_gradient: _FALLBACK, collatz: _FALLBACK}

if __name__ == "__main__":
    harness.main(paddle.__version__, NOTES, paddle.jit.to_static, paddle.to_tensor)
