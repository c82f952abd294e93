import json
import os
import resource
import shutil
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import opsetc
from opsetc.graph import constant
from opsetc.records import Record, append_records, chosen_settings, read_records
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules import Options
from opsetc.schedules.cpu.direct import Direct
from opsetc.targets import resolve_target
from opsetc.tuning import trials, tuner
from opsetc.tuning.isolation import Failure, run_isolated
from opsetc.tuning.search import Search
from opsetc.tuning.workloads import Workload
from support import assert_close, model_of, noise

X = noise(1, 12, 12, 16)
HOST = resolve_target("host")


def network(x):
    x = Relu()(convolve(x, constant(noise(1, 32, 16, 1, 1)), [Window(size, 1) for size in x.shape[1:3]]))
    return convolve(x, constant(noise(1, 16, 32, 3, 3)), [Window(size, 3, before=1, after=1) for size in x.shape[1:3]])


@pytest.fixture
def rounds(monkeypatch):
    """Ends the search after some batches of rounds, however slow the machine is."""

    def limit(count, then=list):
        proposing, left = tuner.Tuner._next_rounds, iter(range(count))
        monkeypatch.setattr(
            tuner.Tuner, "_next_rounds", lambda self: then() if next(left, None) is None else proposing(self)
        )

    return limit


def record(workload="w", threads=1, kind="choice", **parameters):
    return Record(kind, workload, HOST.name, threads, "f32", parameters, 1.0)


def test_tuning_makes_records_that_compile_uses_and_a_second_run_extends(tmp_path, rounds, monkeypatch):
    model, path = model_of(network, X, shapes={0: [1, "height", "width", 16]}), tmp_path / "net.jsonl"
    rounds(1)
    report = opsetc.tune(model, 5, path, threads=1, typical={"in0": X.shape})
    assert len(report.layers) == 2 == report.table().row_count
    module = opsetc.compile(model, records=path, threads=2)  # there are none for two threads
    assert module.tuned_workloads == (2, 2)
    assert [x["parameters"] for x in module.description["kernels"]] == [x.parameters for x in report.layers]
    assert_close(module.run([X])["out0"], opsetc.interpret(model, [X])["out0"])

    def tried():
        return [json.dumps([x.workload, x.parameters]) for x in read_records(path) if x.kind == "trial"]

    first = tried()
    monkeypatch.undo()
    rounds(1)
    opsetc.tune(model, 5, path, threads=1, typical={"in0": X.shape})
    again = tried()[len(first) + 2 :]  # each run begins by measuring the untuned model
    assert again and set(again).isdisjoint(first)


@pytest.mark.parametrize(("layer", "whole", "is_kept"), [(0.5, 0.7, True), (2, 0.7, False), (0.5, 1.2, False)])
def test_a_candidate_is_chosen_only_if_it_and_the_model_are_faster(
    tmp_path, rounds, monkeypatch, layer, whole, is_kept
):
    """The clock is ours: with any other setting, each layer takes `layer` of its time, and the model `whole`."""
    model, measure = model_of(network, X), tuner.Tuner._measure

    def timed(self, groups, turns):
        return [
            [
                replace(x, total=whole if i else 1.0, seconds=dict.fromkeys(x.seconds, 0.25 * (layer if i else 1)))
                for i, x in enumerate(group)
            ]
            for group in measure(self, groups, turns)
        ]

    monkeypatch.setattr(tuner.Tuner, "_measure", timed)
    rounds(1)
    report = opsetc.tune(model, 5, tmp_path / "net.jsonl", threads=1)
    untuned = [x["parameters"] for x in opsetc.compile(model, threads=1).description["kernels"]]
    assert [x.parameters != usual for x, usual in zip(report.layers, untuned, strict=True)] == [is_kept] * 2
    assert (report.before, report.after) == (1.0, whole if is_kept else 1.0)


@pytest.mark.parametrize("fault", ["crashed", "wrong"])
def test_a_bad_candidate_costs_one_trial(tmp_path, rounds, monkeypatch, fault):
    model = model_of(network, X)
    untuned = opsetc.compile(model, threads=1).description["kernels"][0]
    write = Direct.write

    def faulty(self, product):
        if product.layer.key != untuned["workload"] or self.parameters == untuned["parameters"]:
            return write(self, product)
        if fault == "crashed":
            os.kill(os.getpid(), signal.SIGKILL)
        store = product.site.store
        product.site.store = lambda row, column, result: store(row, column, result * 1.1)
        return write(self, product)

    monkeypatch.setattr(Direct, "write", faulty)
    rounds(3)
    report = opsetc.tune(model, 5, tmp_path / "net.jsonl", threads=1)
    tried = [x for x in read_records(report.records) if x.kind == "trial"][2:]
    assert {(x.workload == untuned["workload"], bool(x.error and fault in x.error)) for x in tried} == {
        (True, True),
        (False, False),
    }
    assert report.layers[0].parameters == untuned["parameters"]


def test_choices_are_made_even_if_time_runs_out_for_the_final(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "_next_rounds", lambda self: setattr(self, "deadline", 0))
    report = opsetc.tune(model_of(network, X), 5, tmp_path / "net.jsonl")
    assert "time ran out" in report.summary
    assert opsetc.compile(model_of(network, X), records=report.records).tuned_workloads == (2, 2)


def test_an_interruption_keeps_the_trials(tmp_path, rounds):
    rounds(1, then=lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        opsetc.tune(model_of(network, X), 5, tmp_path / "net.jsonl")
    assert len(read_records(tmp_path / "net.jsonl")) > 2


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_write_that_breaks_off_loses_no_earlier_record(tmp_path, monkeypatch, rounds, fault):
    model, path = model_of(network, X), tmp_path / "net.jsonl"
    earlier = [record(f"layer {i}") for i in range(3)]
    append_records(path, earlier)
    before, begin = path.read_bytes(), tuner.Ledger.begin

    def begin_short_of_room(self, untuned):
        # Past this limit, a write fails as on a full disk; or, by default, the kernel kills the writer.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50,) * 2)
        begin(self, untuned)

    with monkeypatch.context() as patch:
        patch.setattr(tuner.Ledger, "begin", begin_short_of_room)
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        (outcome,) = run_isolated([lambda: opsetc.tune(model, 5, path, threads=1)], 300)
    assert ("it crashed" if fault == "kill" else f"{path}: cannot write") in outcome.reason
    assert path.read_bytes()[:-50] == before and read_records(path) == earlier
    rounds(0)
    opsetc.tune(model, 5, path, threads=1)
    assert read_records(path)[:3] == earlier and len(read_records(path)) == 3 + 2 + 2


def test_a_full_temporary_folder_is_not_held_against_a_candidate(tmp_path, monkeypatch):
    def fill_the_disk(self, untuned):
        begin(self, untuned)
        monkeypatch.setattr(trials, "Build", lambda *_, **__: open("/dev/full", "wb", 0).write(b"weights"))  # noqa: SIM115
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))

    begin = tuner.Ledger.begin
    monkeypatch.setattr(tuner.Ledger, "begin", fill_the_disk)
    with pytest.raises(opsetc.Error, match="the disk is too full"):
        opsetc.tune(model_of(network, X), 5, tmp_path / "net.jsonl")
    assert [x.error for x in read_records(tmp_path / "net.jsonl")] == [None, None]


@pytest.mark.parametrize(("build", "minutes"), [(Relu(), 1), (network, 0), (network, 1e-4)])
def test_the_records_file_is_always_made(tmp_path, build, minutes):
    assert opsetc.tune(model_of(build, X), minutes, tmp_path / "net.jsonl").layers == []
    assert read_records(tmp_path / "net.jsonl") == []


def test_a_hang_is_cut_off():
    assert run_isolated([lambda: 7], 60) == [7]
    assert run_isolated([lambda: time.sleep(600)], 0.1) == [Failure("it timed out")]


def test_damaged_and_concatenated_files_lose_nothing_else(tmp_path):
    path = tmp_path / "net.jsonl"
    append_records(path, [record("a"), record("b")])
    cut = path.read_bytes()[:-20]
    path.write_bytes(b"\xef\xbb\xbf" + cut.replace(b"\n", b"\r\n") + path.read_bytes() + cut)
    append_records(path, [record("c")])
    assert [x.workload for x in read_records(path)] == ["a", "a", "b", "a", "c"]


def test_writers_share_a_file(tmp_path):
    batches = [[record(f"{i} {j}" * 50) for j in range(40)] for i in range(20)]
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(append_records, [tmp_path / "net.jsonl"] * len(batches), batches))
    assert len(read_records(tmp_path / "net.jsonl")) == 800


def test_records_of_format_version_1_are_read(tmp_path):
    line = {
        "version": 1,
        "kind": "choice",
        "workload": "f32 n1 144 c16>32",
        "target": "x86-64-v2",
        "threads": 1,
        "precision": "f32",
    }
    setting = {"algorithm": "direct", "rows": 3, "vectors": 1, "tiles": 5, "chunks": 1, "splits": 1}
    for parameters, is_used in ((setting, True), (setting | {"rows": 99}, False), (setting | {"chunks": 0}, False)):
        (tmp_path / "net.jsonl").write_text(json.dumps(line | {"parameters": parameters}))
        module = opsetc.compile(model_of(network, X), "x86-64-v2", records=tmp_path / "net.jsonl")
        assert (module.description["kernels"][0]["parameters"] == parameters, module.tuned_workloads[0]) == (
            is_used,
            is_used,
        )


def test_the_nearest_thread_count_and_the_latest_choice_win():
    records = [record(threads=2, n=1), record(threads=2, n=2), record(threads=8, n=3), record(kind="trial", threads=2)]
    assert [chosen_settings(records, Options(HOST, threads))["w"]["n"] for threads in (1, 2, 7)] == [2, 2, 3]
    assert chosen_settings(records, Options(HOST, 2, "fast")) == {}


@pytest.mark.parametrize(
    ("text", "message"), [("a model", "not a file of tuning records"), ('{"version": 2}', "newer opsetc")]
)
def test_foreign_records_are_refused_and_left_alone(tmp_path, text, message):
    (tmp_path / "net.jsonl").write_text(text)
    with pytest.raises(opsetc.Error, match=message):
        opsetc.tune(model_of(network, X), 1, tmp_path / "net.jsonl")
    assert (tmp_path / "net.jsonl").read_text() == text


def test_an_algorithm_that_looks_a_little_slower_is_tried_early_and_a_hopeless_one_is_not():
    costs = {"usual": 1.0, "slower": 1.4, "hopeless": 4.0}
    settings = [{"algorithm": name, "rows": rows} for name in costs for rows in range(1, 30)]
    search = Search(Workload("w", 1, settings, [costs[x["algorithm"]] for x in settings], ["node"]))
    search.observe(settings[0], 1.0)
    assert {settings[search.propose()]["algorithm"] for _ in range(3)} == {"usual", "slower"}
