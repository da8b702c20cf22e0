"""`decode` on the UAI networks, against an exact solver and the exact value of the relaxation."""

import dalcrf
from experiments.common import cli, data
from experiments.exactness import exact


def main(arguments: list[str] | None = None) -> list[dict[str, object]]:
    options = cli.parser(__doc__).parse_args(arguments)
    rows = []
    for path in data.uai_networks(options.data)[-1 if options.quick else 0 :]:
        problem = dalcrf.io.read_uai(path)
        best, optimum, relaxed = (
            dalcrf.decode(*problem),
            exact.best_labelling(*problem)[1],
            exact.relaxation_value(*problem),
        )
        rows.append(
            {
                "network": path.stem,
                "score": f"{best.score:.2f}",
                "optimum": f"{optimum:.2f}",
                "below it": f"{abs(best.score / optimum - 1):.2%}",
                "bound": f"{best.bound:.2f}",
                "relaxation": f"{relaxed:.2f}",
                "above it": f"{abs(best.bound / relaxed - 1):.2%}",
                "epochs": int(best.epochs),
            }
        )
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
