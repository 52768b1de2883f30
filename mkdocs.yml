# `make docs` builds the manual into build/site. The site loads nothing from other hosts.
site_name: jax_xhost
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages can be opened as files too.
hooks: [docs/site/hooks.py]
exclude_docs: /site/hooks.py
not_in_nav: /source/
extra_css: [site/style.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: indigo}
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # It reads the sources, so the extension need not be built.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/weight-sync.md
      - guides/rollouts.md
      - guides/tunix.md
      - guides/serving.md
      - guides/pipelines.md
      - guides/restoring.md
      - deployment.md
      - guides/stuck.md
      - sharp-bits.md
  - Reference:
      - python.md
      - api.md
      - trees.md
      - links.md
      - publishing.md
      - changes.md
      - failures.md
      - operating.md
      - security.md
      - cli.md
  - Platforms:
      - gpu.md
      - staging.md
      - rdma.md
      - pjrt.md
  - Internals:
      - performance.md
      - architecture.md
