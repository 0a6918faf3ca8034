# The hooks run the locked tools in .venv, which `make lint` sets up.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --diff
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^((vllm|vllm_audit|vllm_verify|tools|benchmarks|examples)/.*\.pyi?|setup\.py)$
        require_serial: true
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --cache-dir build/import-linter
        language: system
        files: (\.py|^\.importlinter)$
        pass_filenames: false
      - id: gofmt
        name: gofmt
        # gofmt exits with 0 even when it finds differences.
        entry: sh -c 'diff=$(gofmt -d "$@") && test -z "$diff" || { echo "$diff"; exit 1; }' --
        language: system
        types: [go]
      - id: go-vet
        name: go vet
        entry: sh -c 'cd go/detsample && go vet ./...'
        language: system
        types: [go]
        pass_filenames: false
