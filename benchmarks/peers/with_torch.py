"""The workloads under `torch.compile`, which leaves branches on tensors to Python."""

import harness
import torch
from harness import MAX_ITERS, TOLERANCE


@torch.compile
def _cell(params, x, h, c):
    gates = x @ params["wx"] + h @ params["wh"] + params["b"]
    i, f, g, o = torch.chunk(gates, 4, dim=-1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


# Compiling the whole function is accepted, but unrolls into a graph that is slow to compile.
def lstm(params, xs):
    T, batch, _ = xs.shape
    h = torch.zeros((batch, params["wh"].shape[0]))
    c = torch.zeros_like(h)
    outputs = []
    for t in range(T):
        h, c = _cell(params, xs[t], h, c)
        outputs.append(h)
    return torch.stack(outputs), (h, c)


def conjugate_gradient(a, b):
    x = torch.zeros_like(b)
    r = p = b
    rs = r @ r
    for i in range(MAX_ITERS):  # noqa: B007
        ap = a @ p
        alpha = rs / (p @ ap)
        x = x + alpha * p
        r = r - alpha * ap
        rs_new = r @ r
        if torch.sqrt(rs_new) < TOLERANCE:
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


def to_static(program: harness.Program) -> harness.Program:
    if program is not lstm:
        return torch.compile(program)
    # Probing the C++ compiler and precompiling headers is paid once per machine: leave it out.
    torch.compile(lambda x: x + 1)(torch.zeros(64))
    return program


_FALLBACK = "unchanged, but runs eagerly: a branch on a tensor inside a loop is not compiled"
NOTES = {
    lstm: "only the loop body is compiled, as a function of its own",
    conjugate_gradient: _FALLBACK,
    collatz: _FALLBACK,
}

if __name__ == "__main__":
    harness.main(torch.__version__, NOTES, to_static, torch.tensor)
