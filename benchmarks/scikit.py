"""scikit-learn estimators beside mlxtend's `bias_variance_decomp`, which must be installed.

Both fit the same number of bootstrap samples of the whole training set. Each library gets a fresh
process, so its first call pays for its imports, its workers and its compilation.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable

from sklearn import datasets, ensemble, svm, tree
from sklearn.model_selection import train_test_split

# Each case's estimator, data, loss and number of trials.
CASES = {
    "tree, iris": (tree.DecisionTreeClassifier(), datasets.load_iris, "zero_one", 200),
    "SVM, digits": (svm.SVC(), datasets.load_digits, "zero_one", 50),
    "boosting, diabetes": (
        ensemble.GradientBoostingRegressor(),
        datasets.load_diabetes,
        "squared_error",
        50,
    ),
    "forest, digits": (ensemble.RandomForestClassifier(), datasets.load_digits, "zero_one", 50),
}
MLXTEND_LOSSES = {"zero_one": "0-1_loss", "squared_error": "mse"}


def risk_by(library: str, case: str) -> Callable[[], float]:
    """A function that imports the library and decomposes the case's risk with it."""
    estimator, load, loss, trials = CASES[case]
    x, x_test, y, y_test = train_test_split(*load(return_X_y=True), random_state=0)

    def by_bvdjax() -> float:
        import bvdjax

        fitted = bvdjax.train(
            estimator,
            x,
            y,
            loss=loss,
            trials=trials,
            sampling="bootstrap",
            subsample=1,
            progress=False,
        )
        return float(fitted.decompose(x_test, y_test, progress=False).risk)

    def by_mlxtend() -> float:
        from mlxtend.evaluate import bias_variance_decomp

        options = {"loss": MLXTEND_LOSSES[loss], "num_rounds": trials, "random_seed": 0}
        return float(bias_variance_decomp(estimator, x, y, x_test, y_test, **options)[0])

    return by_bvdjax if library == "bvdjax" else by_mlxtend


def time_two_calls(library: str, case: str) -> None:
    """Print the seconds of a first and a second call, and the risk."""
    call, seconds = risk_by(library, case), []
    for _ in range(2):
        began = time.perf_counter()
        risk = call()
        seconds.append(time.perf_counter() - began)
    print(json.dumps([*seconds, risk]))


def in_fresh_process(library: str, case: str) -> list[float]:
    code = f"from benchmarks.scikit import time_two_calls; time_two_calls({library!r}, {case!r})"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def run() -> None:
    from benchmarks.measure import show  # it imports JAX, which a timed process must do itself

    rows = []
    for case, (*_, trials) in CASES.items():
        first, second, risk = in_fresh_process("bvdjax", case)
        their_first, their_second, their_risk = in_fresh_process("mlxtend", case)
        rows.append(
            {"case": case, "trials": trials, "risk": risk, "mlxtend's risk": their_risk}
            | {"first call, s": first, "first: times mlxtend's speed": their_first / first}
            | {"second call, s": second, "second: times its speed": their_second / second}
        )
    show("scikit-learn estimators beside mlxtend", rows)


if __name__ == "__main__":
    run()
