"""What every experiment's command shares: its arguments, its table and its figure."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib.figure import Figure


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of `data`, `--out` and `--quick`, to which a script may add."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the data folder; see experiments/README.md")
    arguments.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "out", help="for figures")
    arguments.add_argument("--quick", action="store_true", help="a small run, to check that it works")
    return arguments


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Print a Markdown table with a column per key. Floats keep four significant digits."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    body = [[_cell(row.get(column, "")) for column in columns] for row in rows]
    for cells in (columns, ["---"] * len(columns), *body):
        print(f"| {' | '.join(cells)} |")


def save_figure(figure: Figure, out: Path, name: str) -> Path:
    """Write `out/name.png`, and say so."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{name}.png"
    figure.savefig(path, dpi=100, bbox_inches="tight")
    print(f"\nWrote {path}")
    return path


def _cell(value: object) -> str:
    if "float" not in str(getattr(value, "dtype", type(value).__name__)):
        return str(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
