# The tools are those of `make lint`, from the project's own environment.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: configuration-page
        name: configuration page
        entry: .venv/bin/python scripts/write_configuration_page.py
        language: system
        files: ^(conf|nemo_mm/config)/
        pass_filenames: false
