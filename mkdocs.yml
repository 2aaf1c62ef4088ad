site_name: conceptshift
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from the disk
strict: true
validation: {anchors: warn, absolute_links: warn, unrecognized_links: warn, omitted_files: warn}
theme:
  name: material
  font: false  # the site makes no request to another host
  features: [navigation.sections, content.code.copy]
hooks: [tools/site_pages.py]
markdown_extensions: [tables, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - data.md
      - training.md
      - words.md
      - trust.md
      - explanations.md
      - python.md
      - sharing.md
      - clusters.md
  - Background:
      - methods.md
      - results.md
      - speed.md
      - papers.md
      - architecture.md
      - loaders.md
      - kernels.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - upgrading.md
