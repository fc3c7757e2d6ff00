#!/usr/bin/env bash
# Installs, then runs the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"

python -m pytest "$@"
