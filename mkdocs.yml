site_name: loadstone
site_dir: build/site
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from a network
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
nav:
  - Home: index.md
  - Installing and settings: setup.md
  - Guides:
      - Runs and quantised models: ordinary-folder.md
      - LoRA adapters: lora.md
      - Merging models: merging.md
      - GGUF: gguf.md
      - Porting: porting.md
      - Inspecting: inspecting.md
      - Training state: training.md
      - Sharded training: distributed.md
      - Coming from other tools: migrating.md
      - Reading: reading.md
      - Saving and converting: writing.md
      - Computing on tensors: arithmetic.md
      - Tensors on disk: disk.md
      - Remote checkpoints: remote.md
      - Clusters: cluster.md
  - Reference:
      - The command line: commands.md
      - Python API: api.md
      - Formats: formats.md
      - Model folders: folders.md
      - Recipes: recipes.md
      - Frameworks: frameworks.md
      - Safety: safety.md
      - Performance: performance.md
      - Native kernels: kernels.md
      - The stored format: stored-format.md
      - Glossary: glossary.md
      - Development: development.md
