#!/bin/sh
# Generates ./configure in a git checkout.
set -eu
cd "$(dirname "$0")"
autoreconf --install
