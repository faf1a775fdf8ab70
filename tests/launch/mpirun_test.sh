#!/usr/bin/env bash
# Under Open MPI's own mpirun.
# shellcheck disable=SC2016 # the ranks expand their own variables
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
need mpirun
[[ $(mpirun --version 2>&1) == *'Open MPI'* ]] || skip "this mpirun is not Open MPI's"
isolate
enter_scratch
name_hosts '127.0.1.1 host'
export TMPDIR=$scratch
mpirun=(mpirun --allow-run-as-root --oversubscribe --bind-to none)

echo 'ranks on one host need nothing more'
run 0 "${mpirun[@]}" -n 3 "$peer" && expect_peers out 3 && expect out 'worker=127\.0\.0\.1:' 3
run 0 "${mpirun[@]}" -n 2 "$coterie" cluster && expect out '^\{"cluster":\{"worker":\["127[^,]*,"127[^,]*\]\}' 2

echo 'a job that holds its port does not disturb the next'
"${mpirun[@]}" -n 1 "$coterie" worker >out.other 2>err.other &
eventually has out.other 'task:0 of worker='
run 0 "${mpirun[@]}" -n 2 "$peer" && expect_peers out 2
kill -TERM $! && { wait $! || true; }

echo 'mpirun counts, not the Slurm job round it, and a meeting address can be given'
run 0 "${mpirun[@]}" -n 2 -x COTERIE_MEET_AT=127.0.0.1:7070 \
  env SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST='n[1-4]' SLURM_TASKS_PER_NODE='2(x4)' "$peer"
expect_peers out 2 && expect out 'worker=127\.0\.0\.1:7070,' 2

echo 'coterie launch counts, not the mpirun round it'
run 0 "${mpirun[@]}" -n 1 "$coterie" launch -n 2 -- "$peer" && expect_peers out 2
