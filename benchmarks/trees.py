"""Time tree ensembles and SVMs beside ONNX Runtime, at one row and at a thousand. It needs the `tabular` extra.

    python benchmarks/trees.py make FOLDER
    python benchmarks/trees.py time FOLDER --threads 1

`make` trains each model on scikit-learn's data, exports it without its ZipMap, and compiles it for any number of rows
and for one. Each call gets other rows than the last, so that the CPU cannot learn the branches by heart.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import runners
import tables

import opsetc

CASES = {"1 row, fixed shape": (1, ".one.so"), "1 row": (1, ".so"), "1000 rows": (1000, ".so")}
ROWS = 8000


def trained_models():
    """The title, the ONNX model and the rows of each."""
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import datasets, ensemble, svm, tree

    digits, cancer = datasets.load_digits(return_X_y=True), datasets.load_breast_cancer(return_X_y=True)
    friedman = datasets.make_friedman1(ROWS, 20, noise=1, random_state=0)
    seeded = {"random_state": 0}
    quiet = {"n_jobs": 1, "verbose": -1}
    for title, estimator, (x, y) in [
        ("Decision tree, digits", tree.DecisionTreeClassifier(**seeded), digits),
        ("Random forest of 100, digits", ensemble.RandomForestClassifier(**seeded), digits),
        ("Random forest of 50, Friedman", ensemble.RandomForestRegressor(50, max_features=5, **seeded), friedman),
        ("Gradient boosting of 100, cancer", ensemble.GradientBoostingClassifier(**seeded), cancer),
        ("XGBoost of 1000, digits", xgboost.XGBClassifier(n_jobs=1), digits),
        ("XGBoost of 300, Friedman", xgboost.XGBRegressor(n_estimators=300, n_jobs=1), friedman),
        ("LightGBM of 100, cancer", lightgbm.LGBMClassifier(**quiet), cancer),
        ("LightGBM of 500, Friedman", lightgbm.LGBMRegressor(n_estimators=500, **quiet), friedman),
        ("RBF SVM, digits", svm.SVC(), digits),
    ]:
        x = x.astype("float32")
        estimator.fit(x, y)
        types = [("x", FloatTensorType([None, x.shape[1]]))]
        if title.startswith("XGBoost"):
            yield title, onnxmltools.convert_xgboost(estimator, initial_types=types), x
        elif title.startswith("LightGBM"):
            yield title, onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=False), x
        else:
            options = {"zipmap": False} if hasattr(estimator, "classes_") else None
            yield title, skl2onnx.to_onnx(estimator, x[:1], options=options), x


def make(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for title, model, x in trained_models():
        (folder / f"{title}.onnx").write_bytes(model.SerializeToString())
        np.save(folder / f"{title}.npy", x[np.random.default_rng(0).integers(len(x), size=ROWS)])
        opsetc.compile(model).save(folder / f"{title}.so")
        opsetc.compile(model, shapes={model.graph.input[0].name: x[:1].shape}).save(folder / f"{title}.one.so")


def measure(path, threads):
    x, name = np.load(path.with_suffix(".npy")), opsetc.load(path.with_suffix(".so")).inputs[0].name
    feeds, row = {}, {"Model": path.stem}
    peer = runners.onnx_runtime(path, feeds, threads)
    for title, (batch, suffix) in CASES.items():
        calls = {"opsetc": runners.library(path.with_suffix(suffix), feeds, threads), "peer": peer}
        batches = itertools.cycle(np.split(x, len(x) // batch))

        def on_new_rows(call, batches=batches):
            feeds[name] = next(batches)
            return call()

        opsetc.testing.assert_close(on_new_rows(calls["opsetc"]), peer())
        seconds = runners.take_turns({key: lambda x=x: on_new_rows(x) for key, x in calls.items()}, 5, 0.03)
        ours, theirs = 1e6 * seconds["opsetc"], 1e6 * seconds["peer"]
        row[title] = f"{ours:.1f} / {theirs:.1f} ({theirs / ours:.1f}x)"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["make", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.action == "make":
        return make(arguments.folder)
    rows = [measure(path, arguments.threads) for path in sorted(arguments.folder.glob("*.onnx"))]
    tables.print_table("Microseconds a call from Python: opsetc / ONNX Runtime", rows)


if __name__ == "__main__":
    main()
