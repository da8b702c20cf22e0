"""MkDocs hooks, which give the site the repository's layout and generate its reference.

The pages link to each other and to other files by their paths in the repository, so those are the site's too.
The reference shows the names that tests/public_api.txt pins, and the build fails if it misses one.
"""

import inspect
import logging
import pkgutil
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import dalcrf

ROOT = Path(__file__).resolve().parents[2]
PINS = (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8").splitlines()
PUBLIC = [name for name in PINS if "(" not in name and name != "dalcrf"]

# Each topic is a page of the reference, and so is each public module.
TOPICS = {
    "Estimators": "CRFClassifier MultiLabelCRF FitCertificate",
    "Graphs": """Graph batch pad chain grid volume GridGraph RegionGraph chain_edges grid_edges volume_edges
        edges_from_adjacency""",
    "Learning": """fit fit_latent FitResult LatentResult Status ConvergenceWarning Interrupted IDAL
        ScalarIDAL""",
    "Models": "Model predict marginals scores save load",
    "Inference": "infer Inference loss loss_with_info decode Decoding sample top_k TopK log_partition_bounds",
    "Entropies": "Exact Shearer TreeReweighted Bethe Gini Shannon QuadraticTRW Entropy",
    "Distributions": "Distribution SegmentDistribution",
}

# Users are handed objects of these classes, and never name them.
RETURNED = {
    "dalcrf.FitCertificate": "dalcrf._estimators.certificate.FitCertificate",
    "dalcrf.GridGraph": "dalcrf._images.graphs.GridGraph",
    "dalcrf.RegionGraph": "dalcrf._images.graphs.RegionGraph",
}

log = logging.getLogger("mkdocs.hooks")


def children(name: str) -> list[str]:
    return [other for other in PUBLIC if other.rpartition(".")[0] == name]


def reference_pages() -> dict[str, list[str]]:
    """Return the names on each page, by its title."""
    topics = {title: [f"dalcrf.{name}" for name in names.split()] for title, names in TOPICS.items()}
    modules = [name for name in children("dalcrf") if inspect.ismodule(pkgutil.resolve_name(name))]
    return topics | {module: children(module) for module in modules}


def address(title: str) -> str:
    return f"docs/reference/{title.lower()}.md"


def public_bases(name: str) -> list[str]:
    bases = getattr(pkgutil.resolve_name(name), "__mro__", ())[1:]
    paths = [f"{base.__module__}.{base.__name__}" for base in bases]
    return [path for path in paths if path in PUBLIC]


def members(name: str) -> list[str]:
    """List the members of a class that need an entry of their own."""
    thing = pkgutil.resolve_name(name)
    if name in RETURNED:
        candidates = [member for member, value in vars(thing).items() if is_documented(member, value)]
    else:
        candidates = [path.rpartition(".")[2] for path in children(name)]
    return [member for member in candidates if not is_covered(name, member)]


def is_documented(member: str, value: object) -> bool:
    return not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property))


def is_covered(name: str, member: str) -> bool:
    """Say whether a member is an argument, is in its class's docstring's list, or is a public base's."""
    thing = pkgutil.resolve_name(name)
    is_argument = any(pin.startswith(f"{name}({member}:") for pin in PINS)
    is_listed = re.search(rf"^ +{member}:", inspect.getdoc(thing) or "", re.MULTILINE) is not None
    is_inherited = any(f"{base}.{member}" in PUBLIC for base in public_bases(name))
    return is_argument or is_listed or is_inherited


def entry(name: str) -> str:
    shown = members(name)
    options = {"members": shown, "inherited_members": shown}
    if name in RETURNED:
        short = name.rpartition(".")[2]
        options |= {"heading": short, "toc_label": short, "merge_init_into_class": False}
    lines = [f"::: {RETURNED.get(name, name)}", f"    options: {options}", ""]
    lines += [f"It also has the members of [`{base}`][].\n" for base in public_bases(name)[-1:]]
    return "\n".join(lines)


def reference_page(title: str, names: list[str]) -> str:
    if title in TOPICS:
        head = f"# {title}\n"
    else:
        head = f"::: {title}\n    options: {{heading_level: 1, members: false}}\n"
    return "\n".join([head, *map(entry, names)])


def on_config(config: MkDocsConfig) -> None:
    config.site_name = f"dalcrf {dalcrf.__version__}"
    (section,) = (item["Reference"] for item in config.nav if "Reference" in item)
    section.extend({title: address(title)} for title in reference_pages())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "experiments" / "README.md"]
    pages += (ROOT / "docs").rglob("*.md")
    linked = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\(([^)#\s]+)", page.read_text(encoding="utf-8"))
    }
    styles = [ROOT / path for path in config.extra_css]
    site = Files(file for file in files if file.src_dir != config.docs_dir)  # These are the theme's.
    for path in sorted({*pages, *linked, *styles}):
        if path.is_file() and path.is_relative_to(ROOT):
            relative = path.relative_to(ROOT).as_posix()
            site.append(File(relative, str(ROOT), config.site_dir, config.use_directory_urls))
    for title, names in reference_pages().items():
        site.append(File.generated(config, address(title), content=reference_page(title, names)))
    return site


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """End the reference's first page with a table of all names."""
    if page.file.src_uri != "docs/api.md":
        return markdown
    rows = ["| page | names |", "| --- | --- |"]
    for title, names in reference_pages().items():
        links = [f"[`{name.rpartition('.')[2]}`][{RETURNED.get(name, name)}]" for name in names]
        rows.append(f"| [{title}](../{address(title)}) | {', '.join(links)} |")
    return "\n".join([markdown, *rows])


def on_post_build(config: MkDocsConfig) -> None:
    """Check that the built pages show just the public names, and load nothing from another host."""
    anchors = set()
    for path in Path(config.site_dir).rglob("*.html"):
        html = path.read_text(encoding="utf-8")
        anchors.update(re.findall(r'<h\d id="(dalcrf\.[\w.]+)"', html))
        for url in re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="((?:https?:)?//[^"]*)"', html):
            log.warning("%s needs the network for %s.", path.name, url)
    for name in sorted(anchors - set(PUBLIC)):
        if not name.startswith(tuple(RETURNED.values())):
            log.warning("The reference shows %s, which is not public.", name)
    for name in sorted(set(PUBLIC) - anchors):
        parent, _, member = name.rpartition(".")
        is_member = parent in anchors and inspect.isclass(pkgutil.resolve_name(parent))
        if not (is_member and is_covered(parent, member)):
            log.warning("The reference lacks %s. Give it a topic in docs/tooling/hooks.py.", name)
