#!/bin/sh
# Make the key that admits the scheduler, the workers and ooc to one cluster. Whoever holds it can run code there.
set -eu
[ $# -eq 1 ] || { echo "Usage: $0 NEW_TLS_FOLDER" >&2; exit 2; }

umask 077
mkdir -- "$1"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 90 -subj /CN=ooc \
    -keyout "$1/key.pem" -out "$1/cert.pem"
