# `make docs` builds this site. docs/tooling/hooks.py collects its pages, and generates the reference.
site_name: dalcrf
site_dir: build/site
strict: true  # Any warning fails the build, such as a broken link.
use_directory_urls: false  # So the pages open from disk, with no server.
hooks: [docs/tooling/hooks.py]
extra_css: [docs/tooling/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Its fonts would come from the network.
  features: [navigation.tabs, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are GitHub's anchors, so a link works both there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tooling/docstrings.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

# Paths start at the repository's root.
nav:
  - Start:
      - Overview: README.md
      - docs/install.md
      - Tutorial: docs/tutorial.md
      - CHANGELOG.md
  - Guides:
      - Learn:
          - docs/text.md
          - docs/time-series.md
          - docs/segmentation.md
          - docs/graphs.md
          - docs/multilabel.md
          - docs/differentiable.md
      - Use given scores:
          - docs/exact.md
          - docs/wide-graphs.md
          - docs/energies.md
          - docs/factors.md
          - docs/distributions.md
      - For any job:
          - docs/data.md
          - docs/entropies.md
          - docs/choosing.md
          - docs/large-fits.md
          - docs/streaming.md
          - docs/migrating.md
          - docs/limits.md
      - Inside:
          - docs/method.md
          - docs/extending.md
          - docs/code.md
  - Reference:
      - All names: docs/api.md
  - Reports:
      - Overview: docs/reports/README.md
      - docs/reports/text.md
      - docs/reports/images.md
      - docs/reports/superpixels.md
      - docs/reports/graphs.md
      - docs/reports/streaming.md
      - docs/reports/networks.md
      - docs/reports/results.md
      - docs/reports/inference.md
      - docs/reports/decoding.md
      - docs/reports/loops.md
      - docs/reports/relaxation.md
      - docs/reports/performance.md
      - docs/reports/matrix.md
      - docs/reports/gpu.md
      - docs/reports/soak.md
      - docs/reports/paper.md
      - docs/reports/no-edges.md
      - experiments/README.md
