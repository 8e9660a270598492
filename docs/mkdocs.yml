# build_site.py gathers the pages, in the layout of the repository.
site_name: torch_tpu
docs_dir: ../build/site-pages
site_dir: ../build/site
# So that the site works from the disk too.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [docs/site.css]
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
nav:
  - README.md
  - docs/install.md
  - User guide:
      - notebooks/01_first_steps.md
      - notebooks/02_eager_execution.md
      - notebooks/03_torch_compile.md
      - notebooks/04_changing_shapes.md
      - notebooks/05_mixed_precision.md
      - notebooks/06_llm_inference.md
      - notebooks/07_distributed.md
      - notebooks/08_planning_and_profiling.md
      - notebooks/09_custom_kernels.md
  - Manual:
      - docs/usage.md
      - docs/examples.md
      - docs/libraries.md
      - docs/migration.md
      - docs/shapes.md
      - docs/compile.md
      - docs/distributed.md
      - docs/custom-ops.md
      - docs/planning.md
      - docs/profiling.md
      - docs/reliability.md
  - Reference:
      - api.md
      - docs/operators.md
      - docs/performance.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
