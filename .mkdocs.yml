site_name: bayesbandit
site_description: Bayesian bandits from NumPyro models, with fast simulation on JAX
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            merge_init_into_class: true
            show_bases: false
            show_source: false
            heading_level: 3
            show_root_toc_entry: false
            # Methods that only the package itself calls.
            filters:
              - "!^_"
              - "!^(for_rewards|for_log|check_bounds|evidence|question|is_exact|method)$"
              - "!^(binding|own_labels|with_arms|check_inference|takes_features|before_data)$"
              - "!^(predictive_as_prior|solve_with_cvxpy)$"
nav:
  - Quick start: index.md
  - Modelling:
      - Writing a model: models.md
      - Fitting and engines: inference.md
      - NumPyro's idioms: idioms.md
      - Contexts: contexts.md
  - Deciding:
      - Choosing a policy and an engine: choosing.md
      - Policies: policies.md
      - VBOS and games: vbos.md
      - Structured bandits: structured.md
      - Architecture search: search.md
  - Studies:
      - Simulation: simulation.md
      - Large studies: scaling.md
  - Real data:
      - Live experiments: experiments.md
      - Storage: storage.md
      - Analysing a log: analysis.md
      - Stopping: stopping.md
  - Reference:
      - Methods and sources: methods.md
      - Limits: limits.md
      - Performance: performance.md
      - Extending: extending.md
      - Architecture: architecture.md
      - API: api.md
      - Changelog: changelog.md
