"""The smoothing weights that give each energy of the benchmark its best accuracy."""

from collections.abc import Callable
from functools import partial

from experiments.accuracy.pixels import Settings, climb
from experiments.common import cli, energies, records

_EPOCHS = 5  # Later passes lower the energy a little, and hardly change the accuracy.


def _searched(name: str, build: Callable[..., energies.Energy], start: Settings) -> list[dict[str, object]]:
    energy, rows = build(), []

    def quality(settings: Settings) -> float:
        labels = energy._replace(**settings).decode(max_epochs=_EPOCHS).labels
        rows.append({"energy": name, **settings, "quality": energy.quality(labels)})
        return rows[-1]["quality"]

    climb(quality, start)
    unsmoothed = {"energy": name, "weight": 0.0, "quality": energy.quality(energy.costs.argmin(2))}
    return sorted([unsmoothed, *rows], key=lambda row: -row["quality"])


def main(arguments: list[str] | None = None) -> list[dict[str, object]]:
    options = records.parser(__doc__).parse_args(arguments)
    step = 8 if options.quick else 1

    def segmentation() -> energies.Energy:
        image, mask = (part[::step, ::step] for part in energies.picture(options.data, "val"))
        return energies.segmentation(energies.pixel_classifier(options.data)(image), mask)

    searches = {
        "Potts": (segmentation, {"weight": 2.0}),
        "stereo": (partial(energies.stereo, step=step), {"weight": 10.0, "limit": 8.0}),
        "denoising": (partial(energies.denoising, step=step), {"weight": 1.2, "limit": 64.0}),
    }
    rows = []
    for name, search in searches.items():
        rows += records.measured(options, f"smoothing-{name}", partial(_searched, name, *search))
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
