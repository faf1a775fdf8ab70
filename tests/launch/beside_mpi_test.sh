#!/usr/bin/env bash
# usage: beside_mpi_test.sh COTERIE BESIDE_MPI STENCIL. The two programs that use both libraries, under Open MPI.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
stencil=${stencil:-$(realpath "$3")}
export stencil
need mpirun
isolate
enter_scratch
name_hosts '127.0.1.1 host'
export TMPDIR=$scratch
mpirun=(mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 -n 3)

run 0 "${mpirun[@]}" "$stencil" 30
expect out '^(Coterie|MPI): [0-9]+ sweeps' 2
for mode in coroutine blocking; do
  run 0 "${mpirun[@]}" -x COTERIE_MEET_AT=127.0.0.1:7070 "$peer" $mode 0.0001 1 16 300000
  expect out "\"mode\": \"$mode\".*\"speed\": [0-9]" 10
done
