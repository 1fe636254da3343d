#!/bin/sh
# Creates .venv with Python 3.15 or later: the interpreter in $1, or else python3 or python3.15 from PATH.
set -eu

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

is_supported .venv/bin/python && exit 0
[ $# -gt 0 ] || set -- python3 python3.15
for interpreter; do
    # --clear removes an environment that an older Python created.
    is_supported "$interpreter" && exec "$interpreter" -m venv --clear .venv
done
echo "Gatelatch needs Python 3.15 or later, and found none as: $*." >&2
echo "Install it from https://www.python.org/downloads/ or with \`uv python install 3.15\`," >&2
echo "then put python3.15 on PATH, or run \`make run PYTHON=/path/to/python\`." >&2
exit 1
