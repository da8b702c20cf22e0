from experiments.common import workloads
from experiments.exactness import certified


def test_ocr_reaches_the_known_optimum_within_100_epochs(data, optimised):
    row = certified.row("OCR", workloads.ocr(data))
    dual, primal = (float(row[name].replace(",", "")) for name in ("dual", "primal"))
    assert dual <= 4234.72 and primal >= 4233.70 and primal - dual <= 1e-3 * primal
    assert row["epochs"] <= 100 and row["test accuracy"] >= 0.805
