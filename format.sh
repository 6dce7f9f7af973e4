#!/usr/bin/env bash
# Format and lint all code, fixing what can be fixed, then check the package's types.
set -euo pipefail
cd "$(dirname "$0")"
uv run ruff check --fix .
uv run ruff format .
uv run mypy
