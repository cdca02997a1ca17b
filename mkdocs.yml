site_name: caffepg
theme:
  name: readthedocs
extra_css: [tables.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/install.md
      - how-to/train.md
      - how-to/envs.md
      - how-to/nets.md
      - how-to/actions.md
      - how-to/recurrent.md
      - how-to/callbacks.md
      - how-to/goals-and-demos.md
      - how-to/pettingzoo.md
      - how-to/tune.md
      - how-to/scale.md
      - how-to/export.md
      - how-to/own-algorithm.md
      - how-to/own-loss.md
      - how-to/jit.md
      - how-to/autodiff.md
      - how-to/from-sb3.md
  - Explanation:
      - explanation/algorithms.md
      - explanation/scaling.md
      - explanation/static-graph.md
      - explanation/architecture.md
      - explanation/post.md
  - Results:
      - results/speed.md
      - results/comparison.md
      - results/little-data.md
      - results/studies.md
  - Reference:
      - reference/commands.md
      - reference/options.md
      - reference/api.md
      - reference/prototxt.md
      - reference/runs.md
      - reference/export.md
