# The hooks run the tools in .venv, so they have the versions that `make test` uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^mada/
        pass_filenames: false
