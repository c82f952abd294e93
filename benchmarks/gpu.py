"""Pack libraries into a folder that checks, tunes and times them on a GPU machine with only NumPy and PyTorch.

    python benchmarks/make_models.py zoo
    python benchmarks/gpu.py job zoo/unet.onnx zoo/ocr_rec.onnx --cases CASES --tune 12
    python job/run.py    # on the machine with the GPU; writes results.tar.gz

To time the tuned libraries, bring that file back and prepare another folder with `--results results.tar.gz`.
Each model has one input of images, with an .npz of it beside the model. Its large weights are replaced by a corner of
themselves, repeated: that takes the same time to run, and lets the folder be small.
"""

import argparse
import copy
import itertools
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import runners
from compare import CONTRACT, errors
from gpu_run import LIBRARIES, batch_of
from onnxruntime.transformers.float16 import convert_float_to_float16

import opsetc
from opsetc.testing import assert_close, contract_bound

MODES = {"f32": "f32", "fast": "fast", "f16": "f32"}  # with their precisions; the last converts the model
PERIODS = (29, 31)  # of repeated weights along their first axes; no tile is a multiple, so a wrong index still shows


def prepare_case(path, folder, target):
    with np.load(path.with_suffix(".npz")) as arrays:
        inputs, want = (
            [arrays[f"{end}{i}"] for i in range(sum(x.startswith(end) for x in arrays))] for end in ("in", "out")
        )
    interpreted = list(opsetc.interpret(path, inputs).values())
    try:
        assert_close(interpreted, want)
    except AssertionError:
        print(f"{path.stem}: its outputs are not the interpreter's, which will be expected instead")
        want = interpreted
    opsetc.compile(path, target).save(folder / f"{path.stem}.so")
    (folder / f"{path.stem}.h").unlink()
    (folder / f"{path.stem}.pickle").write_bytes(pickle.dumps((inputs, want)))


def repeat_weights(model):
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in tensors]
    for name, op in {node.input[1]: node.op_type for node in layers}.items():
        weights = onnx.numpy_helper.to_array(tensors[name])
        if weights.ndim < 2 or any(size <= 2 * period for size, period in zip(weights.shape, PERIODS)):
            continue
        repeated = weights[np.ix_(*(np.arange(size) % period for size, period in zip(weights.shape, PERIODS)))]
        inputs = 0 if op == "MatMul" else 1  # the copies along this axis add up in step
        repeated *= np.sqrt(PERIODS[inputs] / weights.shape[inputs])
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(repeated, tensors[name].name))


def with_shape(original, shape):
    model = copy.deepcopy(original)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dim.dim_value = size
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_value = shape[0]
    del model.graph.value_info[:]
    return model


def in_mode(model, mode):
    return convert_float_to_float16(model, keep_io_types=True) if mode == "f16" else model


def for_torch(graph):
    """The graph in plain Python and NumPy."""
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Constant":
            tensors[node.output[0]] = attributes["value"]
        else:
            nodes.append((node.op_type, list(node.input), node.output[0], attributes))
    constants = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
    outputs = [x.name for x in graph.output]
    return {"nodes": nodes, "constants": constants, "input": graph.input[0].name, "outputs": outputs}


def prepare_model(path, folder, arguments):
    ((name, image),) = np.load(path.with_suffix(".npz")).items()
    pair = np.concatenate([image, image[..., ::-1]])  # two images, so that mixing up a batch shows
    original = onnx.load(path)
    if not arguments.own_weights:
        repeat_weights(original)
    with tempfile.TemporaryDirectory() as scratch:

        def outputs(peer, mode):
            onnx.save(in_mode(with_shape(original, pair.shape), mode), paired := Path(scratch, "pair.onnx"))
            return peer(paired, {name: pair}, 1)()

        want, bounds = outputs(runners.onnx_runtime, "f32"), {}
        if any(x.min() == x.max() for x in want):
            raise SystemExit(f"{path}: an output is the same everywhere, so it would check nothing; try --own-weights")
        for mode in arguments.modes:
            # What rounding does to this model: between two runtimes, or between its f32 and its f16 form.
            other = outputs(runners.onnx_runtime, mode) if mode == "f16" else outputs(runners.openvino, "f32")
            precision = MODES[mode]
            bounds[mode] = [
                max(
                    contract_bound(x.astype("float16") if mode == "f16" else x, precision),
                    CONTRACT[precision][1] * spread,
                )
                for x, spread in zip(want, errors(other, want))
            ]
    about = {"image": image, "want": want, "bounds": bounds, "network": for_torch(original.graph)}
    (folder / "model.pickle").write_bytes(pickle.dumps(about))
    records = arguments.records if arguments.records.exists() else None
    for batch, mode in itertools.product(arguments.batches, arguments.modes):
        images, stem = batch_of(pair, batch), f"{batch}_{mode}"
        model, options = (
            in_mode(with_shape(original, images.shape), mode),
            {"target": arguments.target, "precision": MODES[mode]},
        )
        opsetc.compile(model, records=records, name="net", **options).save(folder / f"{stem}.so")
        if arguments.tune:
            limits = {"candidates": arguments.tune, "megabytes": arguments.megabytes}
            export = opsetc.export_tuning(model, folder / stem, records=arguments.records, **limits, **options)
            print(export.summary.splitlines()[0])


def import_results(path, records):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path) as archive:
        archive.extractall(scratch, filter="data")
        for folder in sorted(Path(scratch).glob("tuning/*")):
            print(opsetc.import_tuning(folder, records).summary)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument(
        "--cases", type=Path, help="a folder of .xml models, each with an .npz of in0, ... and out0, ..."
    )
    parser.add_argument("--target", default="cuda-sm_90")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--tune", type=int, default=0, metavar="CANDIDATES", help="export so many for each library")
    parser.add_argument("--megabytes", type=float, default=1000, help="the most that each export may take")
    parser.add_argument("--results", type=Path, help="an earlier run's results, to add to the records first")
    parser.add_argument("--records", type=Path, default=Path("gpu.jsonl"), help="used if it exists")
    parser.add_argument("--own-weights", action="store_true", help="keep them as they are, in a far larger folder")
    arguments = parser.parse_args()

    folder, here = arguments.folder, Path(__file__).parent
    folder.mkdir(parents=True)
    if arguments.results:
        import_results(arguments.results, arguments.records)
    shutil.copytree(Path(opsetc.__file__).parent, folder / "opsetc", ignore=shutil.ignore_patterns("__pycache__"))
    for source, name in (("gpu_run.py", "run.py"), ("torch_network.py", ""), ("tables.py", "")):
        shutil.copy(here / source, folder / name)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(folder / LIBRARIES, "w:xz", preset=2) as archive:
        for path in sorted(arguments.cases.glob("*.xml")) if arguments.cases else ():
            (own := Path(scratch, "cases")).mkdir(exist_ok=True)
            prepare_case(path, own, arguments.target)
        for path in arguments.models:
            (own := Path(scratch, "models", path.stem)).mkdir(parents=True)
            prepare_model(path, own, arguments)
        archive.add(scratch, ".")
    size = sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())
    print(f"{folder} takes {size / 2**20:.1f} MiB; copy it to the GPU's machine, and run its run.py")


if __name__ == "__main__":
    main()
