"""The `torch.compile` backend, against eager PyTorch."""

import copy
import tomllib
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import torch
from torch import nn

import opsetc
from opsetc.dynamo import backend, compile_graph
from opsetc.dynamo.weights import Snapshot
from support import ROOT, assert_close, noise


def tensor(*shape, **options):
    return torch.from_numpy(noise(*shape, **options)).clone()


def check(got, want):
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, want)), strict=True):
        assert_close(a.detach().numpy(), b.detach().numpy())


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The library, its inputs and the room for its outputs, for each run of one."""
    torch.compiler.reset()
    torch.manual_seed(0)
    seen, run = [], opsetc.Module.run

    def noted(self, inputs, out):
        seen.append((self, inputs, out))
        return run(self, inputs, out)

    monkeypatch.setattr(opsetc.Module, "run", noted)
    return seen


def compiled(net, **options):
    return torch.compile(net, backend=compile_graph, **options)


def libraries(runs):
    return len({id(library) for library, _, _ in runs})


def test_the_entry_point_names_the_backend():
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert EntryPoint("opsetc", group["opsetc"], "").load() is compile_graph


@torch.inference_mode()
def test_tensors_pass_without_copies_and_one_library_serves_every_size(runs, caplog):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2)).eval()
    fast = compiled(net, dynamic=True, options={"threads": 1})
    for x in tensor(2, 3, 5, 6), tensor(4, 3, 9, 7) * 1e3:
        check(y := fast(x), net(x))
        _, (given,), room = runs[-1]
        assert (given.ctypes.data, room["output_0"].ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert libraries(runs) == 1 and "runs in PyTorch" not in caplog.text


@torch.no_grad()
def test_changed_weights_are_noticed(runs):
    net, x = nn.Linear(4, 3), tensor(2, 4)
    fast = compiled(net)
    changes = [
        lambda: None,
        lambda: setattr(net, "bias", nn.Parameter(torch.ones(3))),
        lambda: net.load_state_dict(nn.Linear(4, 3).state_dict()),
        *[lambda: net.bias.data.add_(1)] * 2,  # which leaves the version counter alone
    ]
    for change in changes:
        change()
        for _ in range(2):
            check(fast(x), net(x))
    assert libraries(runs) == backend.MOST_REBUILDS + 2
    assert [x.shape for x in runs[-1][0].inputs] == [(3,), (2, 4)]  # the bias has become an input


@pytest.mark.parametrize("seed", range(20))
def test_snapshots_see_every_kind_of_write(seed):
    rng, flat = np.random.default_rng(seed), tensor(8)
    weights = [flat[:4], flat[4:], tensor(3, 2).t(), torch.from_numpy(array := noise(3)), torch.full((2,), np.nan)]
    views = []
    actions = [
        lambda x: x.data.add_(1),
        lambda x: setattr(x, "data", x.data + 1),
        lambda x: views.append(x.numpy()),
        lambda x: [np.add(view, 1, out=view) for view in (array, *views)],
        lambda x: x.data_ptr(),
        lambda x: x.sum(),
    ]
    snapshots = [Snapshot(weights[i:]) for i in range(3)]
    for _ in range(30):
        actions[rng.integers(len(actions))](weights[rng.integers(len(weights))])
        i = rng.integers(3)
        is_same = all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(weights[i:], snapshots[i].copies))
        assert snapshots[i].matches(weights[i:]) == is_same
        snapshots[i] = snapshots[i] if is_same else Snapshot(weights[i:])


@torch.no_grad()
def test_instances_of_one_class_keep_their_own_weights_across_graph_breaks(runs, caplog):
    class Block(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if y.sum() > 0 else -y

    blocks, x = [Block(4, 4), Block(4, 4)], tensor(2, 4)
    for block in blocks * 2:
        check(compiled(block)(x), block(x))
    assert libraries(runs) >= 2 and "runs in PyTorch" not in caplog.text


@torch.no_grad()
def test_mutations_views_and_strides_are_as_in_eager_mode(runs, caplog):
    def function(x, image):
        x.mul_(2)
        y = image.permute(0, 2, 3, 1).view(-1, 3).sum(1)  # a view only of a channels-last image
        return x[1:], y, y[::2], image.relu(), nn.functional.adaptive_avg_pool2d(image, 1), x.t() + 1

    def arguments():
        return tensor(4, 6)[:, ::2], tensor(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)

    got, want = compiled(function)(*(ours := arguments())), function(*(theirs := arguments()))
    assert [x.stride() for x in got] == [x.stride() for x in want]
    for results in got, want:
        results[0].add_(1)
        results[1].zero_()
    check((*got, *ours), (*want, *theirs))
    assert runs and "runs in PyTorch" not in caplog.text


def test_gradients_come_from_pytorch(runs, caplog):
    net, x = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 2)), tensor(3, 4).requires_grad_()
    got, want = compiled(net)(x), net(x)
    check(got, want)
    check(*(torch.autograd.grad(y.square().sum(), [x, *net.parameters()]) for y in (got, want)))
    assert len(runs[-1][0].outputs) == 1 and "runs in PyTorch" not in caplog.text


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)], ids=["dropout", "batch norm"])
def test_training_mode_runs_in_pytorch(layer, runs, caplog):
    net, x = nn.Sequential(nn.Linear(4, 4), layer), tensor(8, 4)
    twin, results = copy.deepcopy(net), []
    for function, owner in (compiled(net), net), (twin, twin):
        torch.manual_seed(1)
        y = function(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), owner[0].weight), *owner.buffers()))
    check(*results)
    assert not runs and "training mode" in caplog.text


@torch.no_grad()
def test_integers_may_change_and_bad_inputs_get_pytorchs_error(runs, caplog):
    def function(table, indices, step):
        return table[indices] + step

    fast, table = compiled(function, dynamic=True), tensor(5, 3)
    for step in 3, 7:
        check(fast(table, torch.tensor([4, 0]), step), function(table, torch.tensor([4, 0]), step))
    assert libraries(runs) == 1 and "runs in PyTorch" not in caplog.text
    with pytest.raises(IndexError):
        fast(table, torch.tensor([5, 0]), 3)


@torch.no_grad()
def test_assertions_hold_and_a_negated_view_keeps_its_sign(runs, caplog):
    def function(x):
        torch._assert_async((x <= 0).all(), "too large")
        return x + 1

    def negated(number):
        return torch.full((3,), complex(0, number)).conj().imag

    fast = compiled(function)
    for number in 0, 2:  # the first results would show nothing
        check(fast(negated(number)), torch.full((3,), 1.0 - number))
    with pytest.raises(RuntimeError, match="too large"):
        fast(negated(-1))
    assert libraries(runs) == 1 and "runs in PyTorch" not in caplog.text


@torch.no_grad()
def test_what_cannot_be_exported_runs_in_pytorch(runs, caplog):
    x = tensor(3, 3)
    check(compiled(lambda x: torch.special.bessel_j0(x))(x), torch.special.bessel_j0(x))
    assert not runs and "bessel_j0" in caplog.text


@pytest.mark.parametrize("options", [{"precision": "low"}, {"speed": 1}])
def test_wrong_options_are_errors(options):
    with pytest.raises(Exception, match=r"precision"):
        compiled(lambda x: x + 1, options=options)(tensor(2))
