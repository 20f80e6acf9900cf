site_name: fastla
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would come from the network
  navigation_depth: 2
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [style.css]
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            force_inspection: true # some docstrings are put together on import
            inherited_members: true
            filters: ["!^_", "!_request$", "!^get_metadata_routing$"]
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
