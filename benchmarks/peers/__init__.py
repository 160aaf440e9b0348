"""The same programs under other frameworks' compilers, each in an environment of its own.

Install `tensorflow-cpu`, `paddlepaddle setuptools` or `torch numpy` in a virtual environment
and pass its interpreter to `measure`.
"""

from benchmarks.peers.driver import PEERS, WORKLOADS, measure

__all__ = ["PEERS", "WORKLOADS", "measure"]
