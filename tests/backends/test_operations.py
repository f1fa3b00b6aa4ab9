"""Every operation is in the table, on every backend, and means the same replayed as stepped.

cuda/test_kernels.py runs the same checks in the simulator, and on a GPU.
"""

import inspect

import numpy as np
import pytest

from llamalab.backends import create, reference
from llamalab.backends.operations import OPERATIONS
from llamalab.backends.recording import CALLBACK, Recorder
from tests.backends.examples import EXAMPLES, NUMPY, check_operation, normal, outcome
from tests.backends.graphs import check_graph, operations_in
from tests.support import refused

LENGTHS = [(3, 0, 0), (1, 0, 0), (1, 18, 2), (1, 1, 1), (60, 0, 1), (0, 1, 0)]
SEEDS = range(120)


@pytest.fixture(scope="module")
def cpu():
    return create("numba")


def test_the_table_the_reference_and_the_examples_agree():
    functions = inspect.getmembers(reference, lambda f: getattr(f, "__module__", "") == reference.__name__)
    in_order = sorted(functions, key=lambda item: item[1].__code__.co_firstlineno)
    assert [name for name, _ in in_order] == list(OPERATIONS) == list(EXAMPLES)
    for name, function in functions:
        assert inspect.getfullargspec(function).args == OPERATIONS[name].parameters
        result = outcome(NUMPY, name, EXAMPLES[name][0])[0]
        assert result.dtype == OPERATIONS[name].dtype


@pytest.mark.parametrize("op", OPERATIONS)
def test_each_operation_on_the_cpu(cpu, op):
    check_operation(cpu, op)


@pytest.mark.parametrize("name", ["numpy", "numba", "recorder"])
def test_shapes_that_do_not_fit_never_reach_a_kernel(name):
    ops = Recorder() if name == "recorder" else create(name).ops
    with refused(r"add cannot take \(3, 4\), \(3, 5\)\. It needs"):
        ops.add(normal(3, 4), normal(3, 5))


@pytest.mark.parametrize("seeds", np.split(np.array(SEEDS), 4), ids=lambda seeds: f"from {seeds[0]}")
def test_random_graphs_replay_as_they_step(cpu, seeds):
    for seed in seeds.tolist():
        check_graph(cpu, seed, LENGTHS)


@pytest.mark.parametrize("rope", ["q", "k"])
def test_rope_on_the_queries_or_the_keys_alone(cpu, rope):
    check_graph(cpu, 0, LENGTHS, rope=rope, oddness=0)


def test_the_random_graphs_reach_every_operation_fused_and_not():
    graphs = [operations_in(seed) for seed in SEEDS]
    assert set().union(*graphs) == {"attention", CALLBACK, *OPERATIONS} - {"decay"}
    assert 0.25 < np.mean([CALLBACK in graph for graph in graphs]) < 0.75
