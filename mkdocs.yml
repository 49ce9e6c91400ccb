site_name: jaxvr
site_description: Variance-reduced stochastic optimisers in JAX
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - getting-started.md
  - coming-from.md
  - Problems:
      - problems.md
      - penalties.md
      - sparse.md
      - streams.md
  - Solving:
      - convergence.md
      - inference.md
      - choosing.md
      - default-method.md
      - methods.md
      - sweeps.md
      - devices.md
      - long-runs.md
      - extending.md
  - With other libraries:
      - optax.md
      - mars.md
      - sklearn.md
      - gradients.md
      - plots.md
  - Reference:
      - api.md
      - theory.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
