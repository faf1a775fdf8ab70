#!/usr/bin/env bash
# Under MPICH's own launcher, Hydra.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
need mpiexec.hydra
isolate
enter_scratch
name_hosts '127.0.1.1 host'
hydra=(mpiexec.hydra -launcher fork -hosts host)

echo 'ranks on one host need nothing more, and two jobs do not disturb each other'
"${hydra[@]}" -n 1 "$coterie" worker >out.other 2>err.other &
eventually has out.other 'task:0 of worker='
run 0 "${hydra[@]}" -n 3 "$peer" && expect_peers out 3

echo 'Hydra counts, not the launchers round it, whatever their usual order'
run 0 env RANK=0 WORLD_SIZE=1 MASTER_ADDR=host MASTER_PORT=7070 "${hydra[@]}" -n 2 "$peer" && expect_peers out 2
run 0 env OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 "${hydra[@]}" -n 2 "$peer" && expect_peers out 2
