"""How a case's keys and an engine's own arguments become parallel sizes, and which of those are refused."""

import socket
from types import SimpleNamespace

import pytest

from difftest.case import Case, Setup
from difftest.engines import arrival, loopback
from difftest.errors import CouldNotTest
from difftest.reference.replicas import with_replicas
from difftest.runner import unsupported
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan, PlannedInput

EXPERTS = {"layers.0.experts.0.weight": ["experts"]}


def sizes(engine, args=None, **keys):
    setup = Setup(name="mine", engine=engine, args=args or {})
    case = Case(name="case", model="model", engines=(setup,), **{f"{kind}_parallel": n for kind, n in keys.items()})
    return setup, case


@pytest.mark.parametrize(
    ("engine", "args", "keys", "expected", "gpus"),
    [
        ("vllm", {}, {"expert": 2}, Parallel(tensor=2, expert=2), 2),
        ("vllm", {}, {"expert": 2, "data": 2}, Parallel(data=2, expert=2), 2),
        ("sglang", {}, {"expert": 2, "data": 2}, Parallel(tensor=2, data=2, expert=2), 4),
        ("vllm", {"enable_expert_parallel": True, "data_parallel_size": 4}, {"tensor": 2}, Parallel(2, 1, 4, 8), 8),
        ("vllm", {"enable_expert_parallel": False}, {"expert": 2}, Parallel(tensor=2), 2),
        ("sglang", {"pp_size": 3, "tp_size": 1}, {"tensor": 4, "pipeline": 2}, Parallel(pipeline=3), 3),
        ("sglang", {"tp_size": 8, "attn_dp_size": 4, "ep_size": 8}, {}, Parallel(2, 1, 4, 8), 8),
    ],
)
def test_sizes_and_gpus_follow_from_keys_and_args(engine, args, keys, expected, gpus):
    setup, case = sizes(engine, args, **keys)
    assert (case.parallel_of(setup), case.gpus_needed(setup)) == (expected, gpus)
    unsupported.refuse(setup, plan(parameters=EXPERTS), expected)


def test_the_reference_asks_for_no_more_gpus_than_the_engine():
    setup, case = sizes("vllm", expert=2, data=2)
    assert case.gpus_needed(case.reference) == case.gpus_needed(setup) == 2


def plan(inputs=None, **fields):
    inputs = inputs or [PlannedInput(name="short", ids=[1])]
    return Plan(dtype="float32", inputs=inputs, layers=4, reference="transformers", **fields)


@pytest.mark.parametrize(
    ("engine", "args", "keys", "reason"),
    [
        ("vllm", {}, {"pipeline": 5}, "5 pipeline stages need as many layers, and the model has 4"),
        ("vllm", {}, {"tensor": 4, "expert": 2}, "which is 4, and expert_parallel is 2"),
        ("sglang", {}, {"tensor": 2, "expert": 4}, "their number, 2, must be a multiple of expert_parallel"),
        ("hf", {}, {"data": 2}, "cannot have data_parallel 2"),
        ("vllm", {"data_parallel_address": "0.0.0.0"}, {"data": 2}, 'on loopback. Remove "data_parallel_address"'),
        ("vllm", {"data_parallel_rank": 0}, {"data": 2}, 'Remove "data_parallel_rank"'),
        ("vllm", {"data_parallel_size_local": 1}, {"data": 2}, 'Remove "data_parallel_size_local"'),
        ("sglang", {"nnodes": 2, "dist_init_addr": "[::1]:5000"}, {"tensor": 2}, 'Remove "nnodes"'),
        ("sglang", {"attn_dp_size": 2, "host": "::"}, {}, 'Remove "host"'),
        ("sglang", {"moe_a2a_backend": "deepep"}, {"expert": 2}, 'Remove "moe_a2a_backend"'),
        ("sglang", {"ep_num_redundant_experts": 4}, {"expert": 2}, "copied or renumbered"),
    ],
)
def test_sizes_that_cannot_be_judged_are_refused_by_name(engine, args, keys, reason):
    setup, case = sizes(engine, args, **keys)
    with pytest.raises(CouldNotTest, match=reason):
        unsupported.refuse(setup, plan(parameters=EXPERTS), case.parallel_of(setup))


def test_expert_parallelism_needs_experts():
    setup, case = sizes("sglang", expert=2)
    with pytest.raises(CouldNotTest, match="no experts to split"):
        unsupported.refuse(setup, plan(), case.parallel_of(setup))


def test_each_replica_gets_copies_in_other_rounds_with_a_prefix_of_its_own():
    own = [PlannedInput(name=str(n), prompt="text", ids=[n], round=min(n, 1)) for n in range(9)]
    repeat = PlannedInput(name="again", ids=[8], round=12, repeats="8", derived=True)
    stress = PlannedInput(name="wide", ids=[1], round=1, group="wide-batch", derived=True, effort="standard")
    arranged = with_replicas(plan([*own, repeat, stress]), 3)
    last = [(p.copy_of, p.round, p.repeats, p.prompt) for p in arranged.inputs if p.replica == 2]
    assert last == [
        ("0", 2, None, None),
        *((name, 3, None, None) for name in "1238"),
        ("again", 4, "8 on replica 2", None),
    ]
    assert len({planned.name for planned in arranged.inputs}) == 11 + 2 * 6
    assert with_replicas(arranged, 3) is arranged


def test_a_scheduler_takes_a_marked_batch_only_once_it_is_whole():
    taken, hold = [], arrival.together(lambda request: request)
    marked = [{arrival.BATCH_SIZE: 2, "name": name} for name in "ab"]
    hold(list.append, taken, marked[0])
    hold(list.append, taken, {})
    assert taken == [{}]
    hold(list.append, taken, marked[1])
    assert taken == [{}, *marked]


def test_a_store_server_is_given_a_socket_on_its_own_host_and_a_client_is_not():
    def store(*args, **kwargs):
        return SimpleNamespace(args=args, **kwargs)

    server = loopback._on_its_host(store, "127.0.0.1", 0, is_master=True)
    with socket.socket(fileno=server.master_listen_fd) as listener:
        assert listener.getsockname() == server.args
        assert server.args[0] == "127.0.0.1"
    assert vars(loopback._on_its_host(store, "127.0.0.1", 5, is_master=False)) == {
        "args": ("127.0.0.1", 5),
        "is_master": False,
    }
