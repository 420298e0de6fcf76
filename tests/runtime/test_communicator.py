"""Collectives over several workers, with NumPy on all the rows as the oracle."""

import ast
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import slopewood
from slopewood._runtime.communicator import Communicator


def on_workers(function, parts):
    """Call `function(comm, rows)` for each part of the rows, on threads that keep in step."""
    barrier, posted = threading.Barrier(len(parts), timeout=30), {}

    def run(rank):
        def all_reduce(value, combine, tag):
            posted[rank] = value
            barrier.wait()
            result = reduce(combine, map(posted.get, range(len(parts))))
            barrier.wait()
            return result

        return function(Communicator(all_reduce, parts[rank]), parts[rank])

    with ThreadPoolExecutor(len(parts)) as pool:
        return [*pool.map(run, range(len(parts)))]


@pytest.mark.parametrize("seed", range(12))
def test_a_quantile_over_workers_is_that_of_all_rows(seed):
    rng = np.random.default_rng(seed)
    values = [
        rng.normal(size=200) * 10.0 ** rng.integers(-200, 200, 200),
        rng.integers(-3, 3, 200) * 1.0,
        rng.integers(-(2**63), 2**63 - 1, 200),
        rng.integers(2**64 - 1, size=200, dtype=np.uint64),
    ][seed % 4]
    weight, level, owners = rng.integers(4, size=200) * 1.0, rng.random(), rng.integers(2, size=200)
    parts = [np.flatnonzero(owners == rank) for rank in range(3)]
    found = on_workers(
        lambda comm, rows: comm.allreduce_quantile(values[rows], weight[rows], level), parts
    )
    assert found == [np.quantile(values, level, method="inverted_cdf", weights=weight)] * 3


def test_a_tag_tells_call_sites_apart_even_through_a_shared_wrapper():
    tags = []
    comm = Communicator(lambda value, combine, tag: tags.append(tag) or value)

    def wrapper():
        comm.allreduce_sum(1)

    for _ in range(2):
        wrapper()
    wrapper()
    assert tags[0] == tags[1] != tags[2]
    assert "wrapper" in tags[0]


def test_no_collective_hides_in_a_property_or_in_len():
    """Reading one looks harmless, so sooner or later only some of the workers would do it."""
    hidden = []
    for path in Path(slopewood.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                decorators = " ".join(map(ast.unparse, node.decorator_list))
                is_implicit = "property" in decorators or node.name in ("__len__", "__bool__")
                if is_implicit and re.search("allreduce|allgather|collective_", ast.unparse(node)):
                    hidden.append(f"{path.name}: {node.name}")
    assert hidden == []
