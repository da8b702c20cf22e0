"""Solve Sudokus with AD3, from JSON on standard input. This runs on pystruct's Python 3.6."""

import json
import sys
import time

import ad3
import numpy as np


def solve(puzzle: list, units: list) -> list:
    graph = ad3.PFactorGraph()
    cells = [[graph.create_binary_variable() for _ in range(9)] for _ in puzzle]
    for cell, digit in zip(cells, puzzle):  # noqa: B905
        graph.create_factor_logic("XOR", cell, [False] * 9)
        if digit >= 0:
            cell[digit].set_log_potential(10.0)
    for unit in units:
        for digit in range(9):
            graph.create_factor_logic("XOR", [cells[at][digit] for at in unit], [False] * 9)
    return np.reshape(graph.solve()[1], (81, 9)).argmax(1).tolist()


if __name__ == "__main__":
    puzzles, units = json.load(sys.stdin)
    start = time.perf_counter(), time.process_time()
    answers = [solve(puzzle, units) for puzzle in puzzles]
    print(json.dumps([answers, time.perf_counter() - start[0], time.process_time() - start[1]]))
