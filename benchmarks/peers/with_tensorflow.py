"""The workloads under `tf.function(jit_compile=True)`."""

import harness
import tensorflow as tf
from harness import MAX_ITERS, TOLERANCE


def lstm(params, xs):
    T, batch, _ = xs.shape
    h = tf.zeros((batch, params["wh"].shape[0]))
    c = tf.zeros_like(h)
    # `range` and a list are accepted, but unroll into a graph that is slow to compile.
    outputs = tf.TensorArray(tf.float32, size=T)
    for t in tf.range(T):
        gates = xs[t] @ params["wx"] + h @ params["wh"] + params["b"]
        i, f, g, o = tf.split(gates, 4, axis=-1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(c)
        outputs = outputs.write(t, h)
    return outputs.stack(), (h, c)


def conjugate_gradient(a, b):
    x = tf.zeros_like(b)
    r = p = b
    rs = tf.tensordot(r, r, 1)
    i = 0
    for i in tf.range(MAX_ITERS):  # noqa: B007
        ap = tf.linalg.matvec(a, p)
        alpha = rs / tf.tensordot(p, ap, 1)
        x = x + alpha * p
        r = r - alpha * ap
        rs_new = tf.tensordot(r, r, 1)
        if tf.sqrt(rs_new) < TOLERANCE:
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


NOTES = {
    lstm: "tf.range for range, and a TensorArray for the list",
    conjugate_gradient: "tf.range for range, and its index set before the loop",
    collatz: "",
}

if __name__ == "__main__":
    harness.main(tf.__version__, NOTES, tf.function(jit_compile=True), tf.constant)
