site_name: tabload
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a disk

theme:
  name: readthedocs  # it brings its own fonts
  highlightjs: false  # which would come from a CDN
  navigation_depth: 4
extra_css: [manual.css]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, default_lang: pycon, pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: "#"}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # reads the source, and so needs no torch
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__getitem__$", "!^check_worker_number_rationality$"]
            group_by_category: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_object_full_path: true
            show_root_heading: true
            show_source: false
            summary: {classes: true, functions: true}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Recipes: recipes.md
  - Guides:
      - sources.md
      - stores.md
      - types.md
      - transforms.md
      - features.md
      - combining.md
      - caching.md
      - shuffling.md
      - batches.md
      - workers.md
      - gpu.md
      - distributed.md
      - frameworks.md
      - daily.md
      - migrating.md
  - Reference:
      - Python: reference.md
      - cli.md
      - cache-format.md
  - More:
      - examples.md
      - tested.md
      - benchmarks.md
      - peers.md
      - architecture.md
