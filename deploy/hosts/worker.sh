#!/bin/sh
# Start a TLS worker. HOST is this machine's name or address as the scheduler and the other workers reach it.
set -eu
[ $# -eq 5 ] || { echo "Usage: $0 TLS_FOLDER HOST tls://SCHEDULER:8786 THREADS MEMORY" >&2; exit 2; }

export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
# ooc keeps within MEMORY by itself. Dask would write the data to /tmp, or pause the worker.
export DASK_DISTRIBUTED__WORKER__MEMORY__TARGET=False
export DASK_DISTRIBUTED__WORKER__MEMORY__SPILL=False
export DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False
export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False
exec dask worker "$3" --protocol tls --host "$2" --nworkers 1 --nthreads "$4" --memory-limit "$5" \
    --no-dashboard --dashboard-address 127.0.0.1:0 --preload ooc.engine.tls --preload-nanny ooc.engine.tls \
    --preload ooc.engine.dedicated \
    --tls-ca-file "$1/cert.pem" --tls-cert "$1/cert.pem" --tls-key "$1/key.pem"
