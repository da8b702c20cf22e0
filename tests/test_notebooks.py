import gc
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

# What each notebook tells its reader, checked in its own kernel after its last cell.
CLAIMS = {
    "01": """
assert accuracy["CRF"] > max(accuracy["No edges"] + 0.1, 0.95), accuracy
assert (result.model.edge_weights[0, 0].argmax(1) == np.arange(4)).all()
assert result.converged and tighter.converged and tighter.gap < result.gap / 2
assert result.dual <= tighter.primal and tighter.dual <= result.primal
""",
    "02": """
assert bounds.gap[-1] < 1e-4 * bounds.primal[-1], bounds.gap[-1]
np.testing.assert_allclose(bounds.primal[-1], result.primal, rtol=1e-4)
np.testing.assert_allclose(ours, theirs, atol=5e-3)
""",
    "03": """
assert accuracy["CRF layer"] > accuracy["Cross-entropy"] + 0.02, accuracy
assert slopes[0] < 0 < slopes[-1]
# Differences over a tenth of a decade are only this close to a slope.
differences = np.gradient(losses, exponents)
np.testing.assert_allclose(slopes[1:-1], differences[1:-1], atol=0.1 * np.abs(slopes).max())
""",
    "04": """
assert (refined[marked] == scribbles[marked]).all()
pieces = [skimage.measure.label(labels + 1).max() for labels in (alone, refined)]
assert pieces[1] < pieces[0] / 2, pieces
assert tag_accuracy > 0.9, tag_accuracy
assert all(b[0] != "I" or a[2:] == b[2:] for row in tagged for a, b in zip(["O", *row], row))
assert exact["MultiLabelCRF"] > exact["One logistic regression per label"], exact
""",
    "05": """
assert tagger.certificate_.converged and found[-1] > found[0] + 0.15, found
# The share of 200 sentences has a standard error of 0.035.
np.testing.assert_allclose(found, expected, atol=0.08)
assert error[tagger.regularization] < min(0.05, error[10] / 2), error
""",
    "06": """
assert best.converged and correct["decode"] > correct["Each pixel alone"] + 0.2, correct
assert all(run.score <= best.bound and best.score <= run.bound for run in stopped)
assert stopped[-1].gap < stopped[0].gap / 10
assert min(accuracy["refine"], accuracy["refine_dense"]) > accuracy["Classifier"] + 0.2, accuracy
""",
    "07": """
assert right["Through the matching"] > max(right["Softmax"] + 0.3, right["Softmax, then decode"] - 0.1), right
np.testing.assert_allclose([soft.sum(0), soft.sum(1)], 1, atol=1e-3)
assert np.mean(soft == 0) > 0.5
""",
    "08": """
assert log_loss["Distilled"] < 0.95 * log_loss["True tags"], log_loss
assert 1 - accuracy["Segments"] < 0.7 * (1 - accuracy["Chain"]), accuracy
""",
}


def test_notebooks_open_with_one_install_cell_and_store_no_output():
    notebooks = [nbformat.read(path, as_version=4) for path in NOTEBOOKS]
    assert [path.name[:2] for path in NOTEBOOKS] == list(CLAIMS)
    assert len({notebook.cells[0].source for notebook in notebooks}) == 1
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)


def test_the_install_cell_in_an_empty_environment_away_from_the_checkout(tmp_path):
    """As in Colab. Dependencies are left out, so that this needs no network."""
    venv.create(tmp_path / "empty", with_pip=True)
    (content := tmp_path / "content").mkdir()
    cell = nbformat.read(NOTEBOOKS[0], as_version=4).cells[0].source
    environment = os.environ | {"PYTHONPATH": "", "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1"}

    def run(source=""):
        program = cell.replace('SOURCE = ""', f"SOURCE = {source!r}")
        program += "\nprint(importlib.util.find_spec('dalcrf').origin)"
        command = [tmp_path / "empty" / "bin" / "python", "-c", program]
        return subprocess.run(command, cwd=content, env=environment, capture_output=True, text=True)

    (content / "dalcrf").mkdir()  # Python takes any folder of this name for an empty package.
    assert "RuntimeError: dalcrf is not installed. Set SOURCE" in run().stderr
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", content]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    absent = f"git+{(tmp_path / 'absent').as_uri()}"
    assert f"RuntimeError: pip could not install {absent}" in run(absent).stderr
    assert Path(run().stdout.strip()).is_relative_to(tmp_path / "empty")
    assert run(absent).returncode == 0  # Once it is installed, the cell does nothing.


def write_wheel(folder, name, version, *metadata):
    """Write a stand-in for a package, which has only its version and its requirements."""
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        info = f"{name}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")


def test_the_install_cell_keeps_colabs_gpu_and_asks_for_a_restart(tmp_path):
    """Colab has JAX 0.7.2 with its plugin, and has imported NumPy 2.1."""
    for version, numpy in (("0.7.2", "2.1.0"), ("0.10.2", "2.4.0")):
        extra = f'Requires-Dist: jax-cuda12-plugin=={version}; extra == "cuda12"'
        write_wheel(
            tmp_path, "jax", version, f"Requires-Dist: numpy>={numpy}", "Provides-Extra: cuda12", extra
        )
        write_wheel(tmp_path, "jax_cuda12_plugin", version)
        write_wheel(tmp_path, "numpy", numpy)
    write_wheel(tmp_path, "dalcrf", "1.0", "Requires-Dist: jax>=0.8.2")
    venv.create(tmp_path / "colab", with_pip=True)
    environment = os.environ | {"PYTHONPATH": "", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def run(*arguments):
        command = [tmp_path / "colab" / "bin" / "python", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run("-m", "pip", "install", "jax[cuda12]==0.7.2", "numpy==2.1.0").returncode == 0
    session = "import numpy\n" + nbformat.read(NOTEBOOKS[0], as_version=4).cells[0].source
    assert "still holds the older numpy. Restart" in run("-c", session).stderr
    check = "\nimport jax, jax_cuda12_plugin; print(jax.__version__, jax_cuda12_plugin.__version__)"
    assert run("-c", session + check).stdout.split() == ["0.10.2", "0.10.2"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_draws_and_is_right(path, tmp_path, monkeypatch, request):
    if path.name[:2] == "01":  # The others would take longer to optimise than that saves.
        request.getfixturevalue("optimised")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import gc; gc.set_threshold{gc.get_threshold()}"))
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.name[:2]]))
    try:
        # Started in the checkout, the kernel finds dalcrf there and installs nothing.
        nbclient.execute(notebook, cwd=ROOT, timeout=600)
    finally:
        nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if "ConvergenceWarning" in output.get("text", "")]
