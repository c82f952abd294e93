"""opsetc and its peers behind one signature, each at its best: static shapes, all optimisations, no needless copies."""

import os
import time

import numpy as np

# The peers phone home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")


def with_static_inputs(path, feeds, folder):
    """A copy of an ONNX model whose inputs have the shapes of `feeds`."""
    import onnx

    model = onnx.load(path)
    for entry in (entry for entry in model.graph.input if entry.name in feeds):
        for dim, size in zip(entry.type.tensor_type.shape.dim, feeds[entry.name].shape):
            dim.dim_value = size
    onnx.save(model, folder / "static.onnx")
    return folder / "static.onnx"


def onnx_runtime(path, feeds, threads, cache=None):
    """The first call with a `cache` folder saves the optimised model there, and later ones start from it."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    if cache and os.path.exists(saved := os.path.join(cache, "optimised.ort")):
        path, options.graph_optimization_level = saved, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif cache:
        options.optimized_model_filepath = saved
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino(path, feeds, threads, precision="f32", cache=None):
    """Likewise, with OpenVINO's cache of compiled models."""
    import openvino as ov

    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = ov.Core().compile_model(path, "CPU", config | ({"CACHE_DIR": cache} if cache else {}))
    arrays = [feeds[name] for port in model.inputs for name in port.names if name in feeds]
    request = model.create_infer_request()
    return lambda: list(request.infer(arrays, share_inputs=True, share_outputs=True).values())


def litert(path, feeds, threads, reference=False):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO  # AUTO applies XNNPACK
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    inputs = [(port["index"], feeds[port["name"]]) for port in interpreter.get_input_details()]
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def run():
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def library(path, feeds, threads):
    import opsetc

    module = opsetc.load(path, threads)
    return lambda: list(module.run(feeds).values())


def take_turns(runners, rounds, seconds):
    """The seconds of one call of each runner: the median over `rounds` of the median within a turn."""
    medians = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(min(seconds, 0.15))  # the last runner's threads stop spinning
            run()
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(times) < 2:
                run()
                times.append(time.perf_counter() - start)
            medians[name].append(np.median(times))
    return {name: float(np.median(values)) for name, values in medians.items()}
