"""Tuning on other machines: through a tracker and servers on loopback, a stand-in for ssh, and an exported folder."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opsetc
from opsetc.graph import constant
from opsetc.records import read_records
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.windows import Window
from opsetc.runtime.emulators import emulator
from opsetc.targets import resolve_target
from opsetc.targets.linker import run_compiler
from opsetc.tuning import rpc, rpc_secret, rpc_services, ssh, tuner
from opsetc.tuning.devices import Job, ThisMachine
from opsetc.tuning.isolation import TIMED_OUT, Failure
from opsetc.tuning.manifest import read_manifest
from opsetc.tuning.measurement import Method
from opsetc.tuning.pieces import ASSEMBLE, Packer
from opsetc.tuning.size_budget import SizeBudget
from support import HOST, assert_close, model_of, needs_qemu, noise

X = noise(1, 12, 12, 16)
OPSETC = [sys.executable, "-m", "opsetc"]


def network(x):
    x = Relu()(convolve(x, constant(noise(1, 32, 16, 1, 1)), [Window(size, 1) for size in x.shape[1:3]]))
    return convolve(x, constant(noise(1, 16, 32, 3, 3)), [Window(size, 3, before=1, after=1) for size in x.shape[1:3]])


def assert_compile_uses(report, target="host"):
    model = model_of(network, X)
    module = opsetc.compile(model, target, records=report.records, threads=1)
    assert module.tuned_workloads == (2, 2)
    assert [x["parameters"] for x in module.description["kernels"]] == [x.parameters for x in report.layers]
    assert_close(module.run([X])["out0"], opsetc.interpret(model, [X])["out0"])


@pytest.mark.parametrize("seed", range(4))
def test_files_that_share_tensors_are_sent_once_and_come_out_whole(tmp_path, seed):
    rng, packer = np.random.default_rng(seed), Packer()
    tensors = [rng.bytes(64 * int(rng.integers(1, 40_000))) for _ in range(4)] + [bytes(64 * 30_000)]
    for _ in range(3):
        content = b"".join([rng.bytes(64 * int(rng.integers(99))), *(tensors[i] for i in rng.permutation(5)), b"end"])
        (tmp_path / "file").write_bytes(content)
        for name, data in packer.pack(tmp_path / "file", "recipe"):
            (tmp_path / name).write_bytes(data)
        subprocess.run(["sh", "-c", ASSEMBLE + "assemble recipe copy"], cwd=tmp_path, check=True)
        assert (tmp_path / "copy").read_bytes() == content
    assert packer.size < sum(map(len, tensors)) + (1 << 20)


def test_light_workloads_change_in_every_round_and_heavy_ones_share_the_rest():
    sizes, counts = {"none": 0, "light": 1, "middling": 20, "heavy": 100}, Counter()
    size_budget = SizeBudget(sizes)
    size_budget.plan(spent=2 * 121, left=2 * (20 + 200 + 200), rounds=20)
    for _ in range(20):
        for key in size_budget.next_round():
            size_budget.charge(key)
            counts[key] += 1
    assert counts == {"none": 20, "light": 20, "middling": 10, "heavy": 2}


# RPC


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def service(folder, *arguments):
    process = subprocess.Popen(
        [*OPSETC, "rpc", *arguments],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(folder)},
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "new" / "secret"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(rpc_secret.VARIABLE, str(path))
        yield path


@pytest.fixture(scope="module")
def tracker(tmp_path_factory, secret_file):
    """Its address. It has one server, under the key `board`."""
    folder, port = tmp_path_factory.mktemp("services"), str(free_port())
    address = f"127.0.0.1:{port}"
    with service(folder, "tracker", "--port", port) as tracker:
        assert f"listens on {address}" in tracker.stdout.readline()
        with service(folder, "server", "--tracker", address, "--key", "board") as server:
            assert "listens on 127.0.0.1:" in server.stdout.readline()
            yield address


def test_a_server_that_is_killed_midway_costs_no_trial(tracker, tmp_path, monkeypatch, caplog):
    proposing, counts = tuner.Tuner._next_rounds, []
    with service(tmp_path, "server", "--tracker", tracker, "--key", "board") as second:
        second.stdout.readline()

        def next_rounds(self):
            counts.append(self.devices.count)
            if len(counts) == 2:
                os.killpg(second.pid, signal.SIGKILL)
            return proposing(self) if len(counts) < 3 else []

        monkeypatch.setattr(tuner.Tuner, "_next_rounds", next_rounds)
        report = opsetc.tune(model_of(network, X), 10, tmp_path / "net.jsonl", threads=1, rpc=tracker, key="board")
    assert counts[1:] == [2, 1] and "a device dropped out; " in caplog.text
    trials = [x for x in read_records(report.records) if x.kind == "trial"]
    assert len(trials) >= 2 + 2 * 2 * 2 and all(x.seconds for x in trials)
    assert "Of peak" not in [column.header for column in report.table().columns]
    assert_compile_uses(report)


STAND_IN = """
#include "tensor.h"
#include <stdlib.h>
#include <unistd.h>
static float value = VALUE;
static double *seconds;
void *candidate_create(int threads) { return &value; }
const char *candidate_error(void *context) { return ""; }
void candidate_reset(void *context) {}
void candidate_profile(void *context, double *given) { seconds = given; }
int candidate_run(void *context, opsetc_tensor *inputs, opsetc_tensor *outputs) {
  FAULT;
  if (seconds) *seconds += 0.5;
  *outputs = (opsetc_tensor){&value, .dtype = {OPSETC_FLOAT, 32, 1}};
  return 0;
}
"""


@pytest.mark.parametrize("place", ["here", "rpc", "ssh"])
def test_a_library_that_crashes_hangs_or_is_wrong_costs_only_its_job(request, tmp_path, place):
    kinds = {"crash": ("1", "abort()"), "hang": ("1", "pause()"), "nan": ("0.f / 0", ""), "good": ("1", "")}
    for name, (value, fault) in kinds.items():
        source = STAND_IN.replace("VALUE", value).replace("FAULT", fault)
        (tmp_path / "library.c").write_text("#include <stdint.h>" + source)
        headers = os.path.dirname(opsetc.runtime.__file__)
        run_compiler(HOST, ["-shared", "-O2", "-I", headers, "library.c", "-o", f"{name}.so"], tmp_path)
    method, kernels = Method(0, 1, 1e-3, {"layer": 0}), [["layer"]] * 2
    requests = method.requests(kernels, 1)
    (tmp_path / "inputs").write_bytes(requests[: 5 * 8 + 1])  # the flag
    jobs = [
        Job(
            [tmp_path / "good.so", tmp_path / f"{name}.so"],
            tmp_path / "inputs",
            requests,
            1,
            1 if name == "hang" else 60,
        )
        for name in kinds
    ]
    with contextlib.ExitStack() as stack:
        devices = ThisMachine(HOST.architecture)
        if place == "rpc":
            devices = stack.enter_context(rpc.DevicePool(request.getfixturevalue("tracker"), "board", HOST))
        if place == "ssh":
            request.getfixturevalue("boards")
            devices = stack.enter_context(ssh.SshPool("board", HOST))
        crash, hang, nan, good = devices.run(jobs, time.monotonic() + 120)
    assert (method.read(crash, kernels, 1), hang) == (Failure("it crashed"), TIMED_OUT)
    assert [x.wrong for x in method.read(nan, kernels, 1)] == [None, "layer"]
    assert [(x.seconds, x.wrong) for x in method.read(good, kernels, 1)] == [({"layer": 0.5}, None)] * 2


def test_what_keeps_rpc_from_starting_is_explained(tracker, tmp_path, monkeypatch):
    def refuses(message, **options):
        with pytest.raises(opsetc.Error, match=message):
            opsetc.tune(model_of(network, X), 5, tmp_path / "net.jsonl", **options)

    refuses("times under qemu mean nothing", target="aarch64")
    refuses("HOST:PORT", rpc="9190")
    refuses("one ASCII word", rpc=tracker, key="my board")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refuses("cannot reach the tracker", rpc=f"127.0.0.1:{deaf.getsockname()[1]}")
    refuses("cannot load code for the target's architecture", target="aarch64", rpc=tracker, key="board")
    monkeypatch.setattr(rpc, "DEVICE_WAIT", 0.2)
    refuses("no free, usable device for 'phone'.*'board' at 127.0.0.1", rpc=tracker, key="phone")
    monkeypatch.setattr(rpc_services, "find_spec", lambda name: None)
    refuses(r"pip install '\.\[rpc\]'", rpc=tracker)


def is_turned_away(address, data):
    """Whether the service closes the connection, with no more than a challenge for an answer."""
    with socket.create_connection(address, 30) as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(data)
        return len(connection.makefile("rb").read()) <= 32 * data.startswith(rpc_secret.GREETING)
    return True


def test_a_connection_without_the_secret_can_do_nothing(tracker, secret_file, tmp_path):
    from tvm.rpc import base

    def hello(key):
        return struct.pack("<ii", base.RPC_MAGIC, len(key) + 7) + f"client:{key}".encode()

    address, secret = rpc_services.parse_address(tracker), rpc_secret.Secret()
    assert secret_file.stat().st_mode & 0o777 == 0o600
    wrong_proof = rpc_secret.GREETING + bytes(64)
    assert is_turned_away(address, struct.pack("<i", base.RPC_TRACKER_MAGIC)) and is_turned_away(address, wrong_proof)
    with (
        service(tmp_path, "server", "--tracker", tracker, "--key", "own"),
        rpc_services.connect_tracker(address, secret) as member,
    ):
        member.settimeout(60)
        _, (host, port, ticket) = rpc_services.ask(member, "REQUEST", "own", "", 1)
        for data in (hello("own"), hello(ticket), hello("0" * 64), struct.pack("<ii", base.RPC_MAGIC, -1), wrong_proof):
            assert is_turned_away((host, port), data)
        # Neither those nor a silent connection have cost the member its turn, and its key works once.
        with socket.create_connection((host, port)), socket.create_connection((host, port), 5) as session:
            session.sendall(hello(secret.session_key(ticket)))
            assert rpc_secret.receive(session, 4) == struct.pack("<i", base.RPC_CODE_SUCCESS)
            assert is_turned_away((host, port), hello(secret.session_key(ticket)))
        # That session broke off, and the server is on offer again.
        assert rpc_services.ask(member, "REQUEST", "own", "", 1)[1][:2] == [host, port]


def test_a_tuner_or_server_with_another_secret_is_told_so(tracker, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(rpc_secret.VARIABLE, str(tmp_path / "other"))
        with pytest.raises(opsetc.Error, match=r"no opsetc tracker with the secret in .*other"):
            rpc.DevicePool(tracker, "board", HOST).__enter__()
        with service(tmp_path, "server", "--tracker", tracker, "--key", "stranger") as server:
            server.stdout.readline()
            assert "needs a copy of the tracker's file" in server.stdout.readline()
            patch.undo()
            with rpc_services.connect_tracker(rpc_services.parse_address(tracker), rpc_secret.Secret()) as member:
                assert "stranger" not in str(rpc_services.ask(member, "SUMMARY"))


def test_a_service_that_only_sends_a_proof_back_is_not_trusted(secret_file):
    def echo(listener):
        with listener.accept()[0] as connection:
            connection.sendall(rpc_secret.receive(connection, 36)[4:])
            connection.sendall(rpc_secret.receive(connection, 32))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(echo, listener)
        with pytest.raises(rpc_secret.Stranger):
            rpc_secret.Secret().connect(listener.getsockname(), "server")


@pytest.mark.parametrize(("text", "mode", "message"), [("x" * 64, 0o644, "other users"), ("", 0o600, "at least 32")])
def test_a_secret_that_is_none_is_refused(tmp_path, monkeypatch, text, mode, message):
    monkeypatch.setenv(rpc_secret.VARIABLE, str(tmp_path / "secret"))
    (tmp_path / "secret").write_text(text)
    (tmp_path / "secret").chmod(mode)
    with pytest.raises(opsetc.Error, match=message):
        rpc_secret.Secret()


# SSH

SSH = """#!/bin/sh
shift 3
[ "$1" = absent ] && echo "ssh: Could not resolve hostname absent" >&2 && exit 255
printf 'Welcome'
export TMPDIR="$BOARDS/$1"
mkdir -p "$TMPDIR" && echo $$ > "$TMPDIR.pid"
[ "$1" = full ] && trap '' XFSZ && ulimit -f 1
exec "$2"
"""


@pytest.fixture
def boards(tmp_path, monkeypatch):
    """Puts an `ssh` on the PATH that starts a shell here. Gives the folder of each host's temporary folder."""
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("BOARDS", str(tmp_path / "the boards"))
    return tmp_path / "the boards"


def test_tuning_over_ssh_outlasts_a_broken_connection(boards, tmp_path, monkeypatch, caplog):
    proposing, rounds = tuner.Tuner._next_rounds, []

    def next_rounds(self):
        rounds.append(self)
        if len(rounds) == 2:
            os.kill(int((boards / "pi@one.pid").read_text()), signal.SIGHUP)
        return proposing(self) if len(rounds) < 3 else []

    monkeypatch.setattr(tuner.Tuner, "_next_rounds", next_rounds)
    report = opsetc.tune(model_of(network, X), 10, tmp_path / "net.jsonl", threads=1, ssh=["absent", "pi@one"])
    assert "left out: absent: ssh: Could not resolve" in caplog.text and "a device dropped out" in caplog.text
    trials = [x for x in read_records(report.records) if x.kind == "trial"]
    assert len(trials) >= 2 + 2 * 2 and all(x.seconds for x in trials)
    assert not any((boards / "pi@one").iterdir())
    assert_compile_uses(report)


def test_leaving_ends_the_job_on_the_host(boards):
    with ssh._session("board", HOST.architecture) as shell:
        shell.upload("job.sh", b"exec sleep 600")
        shell.start()
        job = int(shell.download("pid"))
    assert not os.path.exists(f"/proc/{job}") and not any((boards / "board").iterdir())


def test_what_keeps_ssh_from_starting_is_explained(boards, tmp_path):
    for hosts, target, message in (
        ("-oProxyCommand=true", "host", "a host is HOST"),
        ([], "host", "a host is HOST"),
        ("board", "aarch64", "board: it is x86_64, and the target is aarch64"),
        ("full", "host", "full: it cannot write to its temporary folder"),
    ):
        with pytest.raises(opsetc.Error, match=message):
            ssh.SshPool(hosts, resolve_target(target)).__enter__()
    model_of(network, X).save(tmp_path / "net.xml")
    command = [*OPSETC, "tune", "net.xml", "--ssh", "absent"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "no usable device over SSH (absent: ssh: Could not resolve hostname absent)" in errors


# An exported folder


def run_script(folder, *command):
    return subprocess.run(["sh", folder / "run.sh", *command], capture_output=True, text=True)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "for the board"
    assert opsetc.export_tuning(model_of(network, X), folder, threads=1, candidates=4, minutes=10).candidates == 4
    assert run_script(folder).returncode == 0
    return folder


@pytest.fixture
def folder(measured, tmp_path):
    return shutil.copytree(measured, tmp_path / "copy")


def set_times(folder, number, seconds):
    """Rewrite a result, as if each layer of the untuned model took 1 s and those of the candidate `seconds`."""
    path, manifest = folder / "results" / f"{number}.result", read_manifest(folder)

    def reply(kernels, seconds):
        times = dict(zip((x.key for x in manifest.workloads), seconds))
        return struct.pack(f"<q{len(kernels)}d", 0, *(times.get(workload, 0) for workload in kernels))

    turn = reply(manifest.kernels[0], (1, 1)) + (reply(manifest.kernels[number], seconds) if number else b"")
    turns = turn * manifest.turns
    path.write_bytes(path.read_bytes()[: -len(turns)] + turns)


def test_results_alone_become_records_and_the_fastest_setting_of_each_layer_wins(folder, tmp_path):
    for number, seconds in enumerate([None, (0.9, 2), (0.5, 0.99), (0.7, 1.5), (3, 1.1)]):
        set_times(folder, number, seconds)
    report = opsetc.import_tuning(folder / "results", tmp_path / "net.jsonl")
    manifest = read_manifest(folder)
    first, second = manifest.workloads
    assert [x.parameters for x in report.layers] == [
        first.candidates[manifest.rounds[2][first.key]],
        second.candidates[0],
    ]
    assert (report.before, report.after, report.trials) == pytest.approx((2, 1.5, 10))
    assert_compile_uses(report)

    # The next export tries that choice again, and otherwise only what is new.
    opsetc.export_tuning(model_of(network, X), tmp_path / "next", threads=1, records=report.records, candidates=2)
    old, new = ([x.candidates[1:] for x in read_manifest(each).workloads] for each in (folder, tmp_path / "next"))
    assert [[x for x in b if x in a] for a, b in zip(old, new)] == [[report.layers[0].parameters], []]
    assert run_script(tmp_path / "next").returncode == 0
    (tmp_path / "next/results/1.result").unlink()
    opsetc.import_tuning(tmp_path / "next", report.records)
    kept = opsetc.compile(model_of(network, X), records=report.records, threads=1).description["kernels"][0]
    assert kept["parameters"] == report.layers[0].parameters


def test_crashed_wrong_and_missing_candidates_are_left_out(folder, tmp_path):
    results = folder / "results"
    for number in range(5):
        set_times(folder, number, (0.1, 0.1))
    content = bytearray((results / "2.result").read_bytes())
    difference = content.index(b"\n") + 1 + 8 + 40 + 16  # past the start, the untuned model's check and one magnitude
    content[difference : difference + 8] = struct.pack("<d", 1e9)
    (results / "2.result").write_bytes(content)
    (results / "1.result").write_bytes((results / "1.result").read_bytes()[:-9])
    (results / "3.result").unlink()
    (results / "4.result").write_bytes(b"")
    report = opsetc.import_tuning(folder, tmp_path / "net.jsonl")
    for words in ("1 is left out: it crashed", "2 is left out: its output was wrong", "4 is left out", "1 of 4 cand"):
        assert words in report.summary
    assert [x.parameters for x in report.layers] == [x.candidates[0] for x in read_manifest(folder).workloads]


def test_the_script_carries_on_past_an_interruption_and_a_broken_candidate(folder):
    for number in (2, 4):
        (folder / f"results/{number}.result").unlink()
    (folder / "data/2.recipe").write_text("0.pack 1 100\n")
    lines = run_script(folder).stdout.splitlines()
    assert lines[:3] == ["0 of 4: measured", "2 of 4: failed with status 1", "4 of 4: measured"]


def test_foreign_results_and_folders_are_refused(folder, tmp_path):
    def refuses(message, source=folder):
        with pytest.raises(opsetc.Error, match=message):
            opsetc.import_tuning(source, tmp_path / "net.jsonl")

    with pytest.raises(opsetc.Error, match="not empty"):
        opsetc.export_tuning(model_of(network, X), folder)
    refuses("not an exported folder", tmp_path)
    manifest = json.loads((folder / "manifest.json").read_text())
    for change, message in (
        ({"export": "0" * 16}, "belongs to another export"),
        ({"format_version": 3}, "needs a newer opsetc"),
        ({"rounds": [{"unknown": 1}] * 5}, "damaged"),
    ):
        (folder / "manifest.json").write_text(json.dumps(manifest | change))
        refuses(message)
    (folder / "results/manifest.json").write_text(json.dumps(manifest | {"export": "0" * 16}))
    assert "belongs to another export" in run_script(folder).stderr
    (folder / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(folder / "results")
    refuses("no results yet")
    assert not (tmp_path / "net.jsonl").exists()


def test_an_export_that_cannot_keep_to_its_size_leaves_nothing(tmp_path):
    with pytest.raises(opsetc.Error, match="allow more megabytes"):
        opsetc.export_tuning(model_of(network, X), tmp_path, candidates=1, megabytes=0.01)
    assert not any(tmp_path.iterdir())


@needs_qemu
def test_an_export_for_arm_runs_under_qemu_but_gives_no_times(tmp_path):
    opsetc.export_tuning(model_of(network, X), tmp_path / "arm", "cortex-a76", threads=1, candidates=1)
    assert "1 of 1: measured" in run_script(tmp_path / "arm", *emulator("aarch64")).stdout
    command = [*OPSETC, "tune", "--import", "arm"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "emulator" in output and " ms" not in output and "left out" not in output
    assert [x.seconds for x in read_records(tmp_path / "model.jsonl")] == [None, None]
    module = opsetc.compile(model_of(network, X), "cortex-a76", records=tmp_path / "model.jsonl")
    assert module.tuned_workloads == (2, 2)
