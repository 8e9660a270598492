root: README
subtrees:
  - caption: Manual
    entries:
      - file: docs/install
      - file: docs/usage
      - file: docs/libraries
      - file: docs/serving
      - file: docs/tensors
      - file: docs/shapes
      - file: docs/compile
      - file: docs/graphs
      - file: docs/attention
      - file: docs/mesh
      - file: docs/distributed
      - file: docs/platforms
      - file: docs/profiling
      - file: docs/planning
      - file: docs/reliability
      - file: docs/custom-ops
      - file: docs/migration
      - file: docs/examples
  - caption: Notebooks
    entries:
      - glob: notebooks/*
  - caption: Reference
    entries:
      - file: docs/reference
      - file: docs/operators
      - file: docs/suites
      - file: docs/performance
      - file: CHANGELOG
  - caption: Development
    entries:
      - file: docs/architecture
      - file: CONTRIBUTING
