"""Which cells there are, which stand beside each, and which public calls have none."""

from experiments.benchmark.matrix import batches, files_and_metrics, formulas, images, inference, learning
from experiments.benchmark.matrix.cells import BOTH, LARGE, SMALL, Cell

_SUBJECTS = inference, batches, learning, images, formulas, files_and_metrics
_TRACED_SIZES = {"jit": (LARGE,), "vmap": (SMALL,), "grad": (LARGE,)}

WORKS = {work.name: work for subject in _SUBJECTS for work in subject.works()}
YARDSTICKS = {work.name: work for subject in _SUBJECTS for work in subject.yardsticks()}

UNTIMED = {
    r".*\.replace|Model|IDAL|Status|ops\.(State|Certificate)": "It only holds its arguments.",
    r"Inference|Decoding|TopK|FitResult|LatentResult|ConvergenceWarning|Interrupted": "It is an outcome.",
    r"CRFClassifier|MultiLabelCRF|nn\.CRF": "It only holds its settings. Its methods have cells.",
    r"(Segment)?Distribution": "Each cell of its methods builds it.",
    r"Gini|QuadraticTRW|Shannon|Shearer|TreeReweighted|Bethe|Exact": "The solves under it have cells.",
    r"Entropy.*|\w+\.(height|gradient|curvature)": "It is for a subclass to define, and for solves to call.",
    r"(TreeReweighted|Bethe|Exact)\.(value|conjugate)": "This entropy is no sum over single tables.",
    r".*_with_info": "It is its twin's solve, and returns the tables as `infer` does.",
    r"metrics\.\w+_scorer": "It is `predict` and then its metric.",
    r"MultiLabelCRF\.decision_function": "It is `predict_proba` less a half.",
    r"ScalarIDAL.*|ops\.Objective.*": "It is the paper's solver, which the benchmark's own rows time.",
    r"datasets\..*|plot\..*": "It makes examples or pictures for the manual.",
}
"""Patterns of the public names that have no cell, and why."""


def cells(*, every_size: bool = False) -> dict[str, Cell]:
    """List all cells by name. Unless `every_size` is set, most compile for one size only."""
    listed = (
        Cell(work, door, size)
        for work in (WORKS | YARDSTICKS).values()
        for door in work.doors
        for size in (BOTH if every_size else _TRACED_SIZES.get(door, work.sizes))
    )
    return {cell.name: cell for cell in listed}


def beside(cell: Cell, known: dict[str, Cell]) -> list[Cell]:
    """List a cell's yardsticks: the works that it names and its own, by its door or by a plain call."""
    names = (
        f"{work}, {door}, {cell.size}"
        for work in (*cell.work.against, cell.work.name)
        for door in (cell.door, "eager", "jit")
    )
    return [known[name] for name in dict.fromkeys(names) if name in known and name != cell.name]
