#!/bin/sh
# Installs the programs that tests need and this machine lacks: Chromium, PostgreSQL and jq. "node" adds
# Node.js, and "all" also those of `make interop` and `make faults`. conda-forge packages go into .tools.
set -eu

has_program() { command -v "$1" >/dev/null; }
can_use_apt() { has_program apt-get && [ "$(id -u)" = 0 ]; }
install_apt_packages() { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null; }

if ! has_program chromium && ! has_program chromium-browser && ! has_program google-chrome; then
    if can_use_apt; then install_apt_packages chromium fonts-dejavu-core; else .venv/bin/python -m playwright install chromium; fi
fi

# `make faults` verifies the units in deploy/systemd, and fails without systemd-analyze.
if [ "${1:-}" = all ] && ! has_program systemd-analyze && can_use_apt; then install_apt_packages systemd; fi

missing=
has_program initdb || missing=postgresql
has_program jq || missing="$missing jq"
if [ "${1:-}" = all ]; then
    for program in caddy docker-compose gitea valkey-server; do
        has_program $program || missing="$missing $program"
    done
fi
if [ -n "${1:-}" ]; then
    node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' 2>/dev/null || missing="$missing nodejs=26"
fi
[ -n "$missing" ] || exit 0

if ! has_program micromamba; then
    echo "Put these on PATH, or install micromamba so that they can be fetched: $missing" >&2
    exit 1
fi
if [ -d .tools/conda-meta ]; then subcommand=install; else subcommand=create; fi
# shellcheck disable=SC2086
micromamba "$subcommand" --yes --quiet --prefix "$PWD/.tools" --channel conda-forge $missing
