"""Learn on all 367 CamVid training images at pixel level, to a gap of 1e-2."""

import functools

import dalcrf
from experiments.benchmark.clock import peak_bytes, timed
from experiments.common import cli, workloads


def main(arguments: list[str] | None = None) -> dict[str, object]:
    parser = cli.parser(__doc__)
    parser.add_argument("--regularization", type=float, default=1000.0)
    parser.add_argument("--test-images", type=int, help="score this many, evenly spaced; the default is all")
    options = parser.parse_args(arguments)
    grids = functools.partial(workloads.camvid_grids, options.data, downscale=8 if options.quick else 1)

    graph, labels = workloads.joined(*grids("train", limit=2 if options.quick else None))
    result, time = timed(
        lambda: dalcrf.fit(
            graph, labels, num_labels=11, regularization=options.regularization, tolerance=1e-2, progress=True
        )
    )
    row = {
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "epochs": int(result.epochs),
        "gap": f"{result.gap / result.primal:.1e}",
        "seconds": time.wall,
        "CPU seconds": time.cpu,
        "peak GB": peak_bytes() / 1e9,
    }
    model, graph, result = result.model, None, None
    cli.print_table([row])
    options.out.mkdir(parents=True, exist_ok=True)
    dalcrf.save(model, options.out / "camvid_pixels.npz")

    test = grids("test", limit=2 if options.quick else options.test_images)
    row["test accuracy"] = workloads.accuracy(model, *test, tolerance=0.05)
    print(f"\nPixel accuracy on {len(test[0])} test images: {row['test accuracy']:.4f}")
    return row


if __name__ == "__main__":
    main()
