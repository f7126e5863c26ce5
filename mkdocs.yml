site_name: tensorkeep
use_directory_urls: false  # so that the built site also opens from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
nav:
  - index.md
  - tutorial.md
  - what-is-saved.md
  - errors.md
  - Recipes:
      - recipes/trainer.md
      - recipes/lora.md
      - recipes/lightning.md
      - recipes/accelerate.md
      - recipes/jax.md
      - recipes/keras.md
      - recipes/tensorflow.md
      - recipes/fsdp.md
      - recipes/slurm.md
      - recipes/buckets.md
      - recipes/fine-tuning.md
      - recipes/settings.md
      - recipes/nan.md
      - recipes/export.md
      - recipes/from-pytorch.md
      - recipes/from-orbax.md
      - recipes/from-tensorflow.md
  - Guides:
      - guide/saving.md
      - guide/runs.md
      - guide/data.md
      - guide/command.md
      - guide/fast-saves.md
      - guide/run-log.md
      - guide/views.md
      - guide/pytorch.md
      - guide/extending.md
      - guide/objects.md
      - guide/formats.md
      - guide/pytorch-files.md
      - guide/tensorflow-files.md
      - guide/versions.md
  - Reference:
      - Python: reference/api.md
      - Commands: reference/commands.md
  - Concepts:
      - glossary.md
      - guarantees.md
      - benchmarks.md
      - format.md
      - architecture.md
