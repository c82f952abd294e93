"""Run Android's NNAPI test vectors: python tests/nnapi_vectors.py NeuralNetworks/runtime/test/generated

Each vector must pass within the tolerances of Android's own harness, or be refused with its operation's name.
One that Android refuses for a limit that opsetc lacks is counted as accepted, if it gives the outputs that it lists.
"""

import argparse
import contextlib
import random
import re
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import opsetc
from opsetc import nnapi

LOOP_SECONDS = 1  # a vector with an endless loop expects a timeout
EXPERIMENTAL = {"DENSIFY": 20000}
TOLERANCES = {"float32": (5 * 2.0**-23, 1e-5), "float16": (5 * 2.0**-10, 5 * 2.0**-10), "bool": (0, 0)}  # else 1 step

_VECTOR = re.compile(r'static TestModel model = (.*?)TestModelManager::get\(\)\.add\("(\w+)"', re.S)
_OPERAND = re.compile(
    r"\.type = TestOperandType::(?P<type>\w+),\s*\.dimensions = \{(?P<dimensions>[^}]*)\},[^.]*\.numberOfConsumers"
    r"[^.]*\.scale = (?P<scale>[^,]*),\s*\.zeroPoint = (?P<zero_point>[^,]*),\s*\.lifetime = \w+::(?P<lifetime>\w+),"
    r"\s*\.channelQuant = \{(?:\s*\.scales = \{(?P<scales>[^}]*)\},\s*\.channelDim = (?P<axis>\d+)\s*)?\},"
    r"\s*\.isIgnored = (?P<ignored>\w+),\s*\.data = [^(]*\(\{(?P<data>[^}]*)\}"
)
_OPERATION = re.compile(r"TestOperationType::(\w+),\s*\.inputs = \{([^}]*)\},\s*\.outputs = \{([^}]*)\}")
_SUBGRAPH = re.compile(r"(.*?)\.inputIndexes = \{([^}]*)\},\s*\.outputIndexes = \{([^}]*)\}", re.S)


def numbers(text, dtype="int64"):
    text = re.sub(r"std::numeric_limits<\w+>::infinity\(\)", "inf", text.replace("true", "1").replace("false", "0"))
    return np.array(re.sub(r"(?<!in)f", "", text).split(",") if text.strip() else [], "float64").astype(dtype)


@dataclass
class Subgraph:
    operands: list
    operations: list
    inputs: list
    outputs: list

    @classmethod
    def of(cls, text, inputs, outputs):
        operands = [found.groupdict() for found in _OPERAND.finditer(text)]
        assert len(operands) == text.count("TestOperandType::"), "an operand is written in another form"
        return cls(operands, _OPERATION.findall(text), numbers(inputs).tolist(), numbers(outputs).tolist())

    def array(self, index):
        operand = self.operands[index]
        array = numbers(operand["data"], nnapi.OperandCode[operand["type"]].dtype)
        shape = numbers(operand["dimensions"])
        return array.reshape(shape) if array.size == shape.prod() else array

    def builder(self, referenced):
        builder = nnapi.ModelBuilder()
        for operand in self.operands:
            code = nnapi.MODEL if operand["type"] == "SUBGRAPH" else nnapi.OperandCode[operand["type"]]
            quantization = numbers(operand["scale"], "float32").item(), int(operand["zero_point"])
            index = builder.add_operand(code, numbers(operand["dimensions"]), *quantization)
            if operand["scales"]:
                scales = numbers(operand["scales"], "float32")
                builder.set_operand_symm_per_channel_quant_params(index, int(operand["axis"]), scales)
            if code == nnapi.MODEL:
                builder.set_operand_value_from_model(index, referenced[int(operand["data"])].builder(referenced))
            elif operand["lifetime"].startswith("CONSTANT"):
                builder.set_operand_value(index, self.array(index).tobytes())
        for name, inputs, outputs in self.operations:
            builder.add_operation(
                EXPERIMENTAL.get(name) or nnapi.OperationCode[name], numbers(inputs), numbers(outputs)
            )
        builder.identify_inputs_and_outputs(self.inputs, self.outputs)
        return builder


class Vector:
    def __init__(self, text, name):
        self.name, self.expects_failure = name, ".expectFailure = true" in text
        self.is_half = ".isRelaxed = true" in text or "TENSOR_FLOAT16" in text
        self.sampling_tolerance = float(re.search(r"DistributionTolerance = ([\d.]+)", text)[1])
        text = text[: text.rindex(".outputIndexes")] + re.search(r".*(\.outputIndexes[^}]*\})", text, re.S)[1]
        self.main, *self.referenced = (Subgraph.of(*parts) for parts in _SUBGRAPH.findall(text))
        # An input without data is an optional operand that the caller leaves out.
        self.main.inputs = [index for index in self.main.inputs if self.main.operands[index]["data"]]

    def check(self, feeds, outputs):
        for index, got in zip(self.main.outputs, outputs.values(), strict=True):
            want = self.main.array(index)
            if self.sampling_tolerance:
                odds = np.exp(feeds[0].astype("float64"))
                shares = np.stack([np.bincount(row, minlength=odds.shape[1]) / len(row) for row in got])
                np.testing.assert_allclose(shares, odds / odds.sum(1, keepdims=True), 0, self.sampling_tolerance)
            elif self.main.operands[index]["ignored"] == "false":
                assert got.dtype == want.dtype and got.size == want.size, f"got {got.dtype}{got.shape} for {want.shape}"
                kind = "float16" if self.is_half and want.dtype.kind == "f" else want.dtype.name
                got, want = (x.astype("float64").ravel() for x in (got, want))
                np.testing.assert_allclose(got, want, *TOLERANCES.get(kind, (0, 1)), err_msg=f"operand {index}")

    def verdict(self, compiled):
        """One of passed, refused, accepted and failed, and the reason."""
        feeds = list(map(self.main.array, self.main.inputs))
        try:
            model = self.main.builder(self.referenced).finish()
            module = opsetc.compile(model) if compiled else None
            with time_limit(LOOP_SECONDS if self.expects_failure else 0):
                outputs = module.run(feeds) if module else opsetc.interpret(model, feeds)
            self.check(feeds, outputs)
        except (opsetc.Error, TimeoutError) as error:
            names = {name for subgraph in (self.main, *self.referenced) for name, *_ in subgraph.operations}
            is_refusal = "not supported" in str(error) or "must be a constant" in str(error)
            is_named = is_refusal and any(name in str(error) for name in names)
            is_undefined = all(self.main.operands[index]["ignored"] == "true" for index in self.main.outputs)
            if self.expects_failure or is_undefined:
                return "passed", ""
            return ("refused" if is_named else "failed", str(error))
        except AssertionError as error:
            return "failed", " ".join(str(error).split())
        return (
            ("accepted", "Android refuses this, but it gives the listed outputs")
            if self.expects_failure
            else ("passed", "")
        )


@contextlib.contextmanager
def time_limit(seconds):
    def expire(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds .example.cpp files, at any depth")
    parser.add_argument("--files", default="", metavar="REGEX", help="only the files whose names match")
    parser.add_argument("--sample", type=int, metavar="N", help="only a seeded choice of N vectors of each file")
    parser.add_argument("--compile", action="store_true", help="run compiled code, not the interpreter")
    arguments, counts = parser.parse_args(), Counter()
    for path in sorted(arguments.folder.rglob("*.example.cpp")):
        found = _VECTOR.findall(path.read_text()) if re.search(arguments.files, path.name) else []
        for text, name in random.Random(path.name).sample(found, min(arguments.sample or len(found), len(found))):
            verdict, reason = Vector(text, name).verdict(arguments.compile)
            counts[verdict] += 1
            if reason:
                print(f"{verdict} {name}: {reason[:400]}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("passed", "refused", "accepted", "failed")))
    return bool(counts["failed"]) or not counts


if __name__ == "__main__":
    sys.exit(main())
