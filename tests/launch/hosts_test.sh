#!/usr/bin/env bash
# Three hosts with addresses of their own, as network namespaces on a bridge, with each launcher's variables.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
isolate
enter_scratch
make_hosts

# peers 'HOST...' VARIABLE=VALUE...: a peer on each of those hosts, last rank first. In values, @ stands for the rank.
peers() {
  local places rank started=()
  read -ra places <<<"$1"
  shift
  : >out && : >err
  for ((rank = ${#places[@]} - 1; rank >= 0; --rank)); do
    on "${places[rank]}" env "${@//@/$rank}" "$peer" >>out 2>>err &
    started+=($!)
  done
  for process in "${started[@]}"; do finish 0 "$process"; done
  expect_peers out ${#places[@]}
}
# Over TCP, since the hosts share a kernel and might find a shorter way.
export COTERIE_TRANSPORT=tcp COTERIE_SECRET=sesame

echo "Coterie's own variables"
peers '1 2 3' COTERIE_RANK=@ COTERIE_SIZE=3 COTERIE_MEET_AT=10.0.0.1:7070
expect out 'worker=10\.0\.0\.1:7070,10\.0\.0\.2:[0-9]+,10\.0\.0\.3:[0-9]+$' 3

echo 'TF_CONFIG, with names and addresses'
peers '1 2 3' 'TF_CONFIG={"cluster":{"worker":["n01:7070","10.0.0.2:7070","n03:7070"]},"task":{"type":"worker","index":@}}'

echo 'Slurm, with tasks dealt in blocks and in turns'
slurm=(SLURM_PROCID=@ SLURM_JOB_ID=41 SLURM_STEP_ID=0 'SLURM_STEP_NODELIST=n[01-03]' 'SLURM_STEP_TASKS_PER_NODE=2,1(x2)')
peers '1 1 2 3' "${slurm[@]}" && expect out 'worker=n01:[0-9]+,n01:[0-9]+,n02:[0-9]+,n03:[0-9]+$' 4
peers '1 2 3 1' "${slurm[@]}" SLURM_DISTRIBUTION=cyclic

echo "torchrun's variables, with two ranks on the first host"
peers '1 1 2 2' RANK=@ WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=n01 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none

echo "mpirun's variables"
mpi=(OMPI_COMM_WORLD_RANK=@ OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1)
run 1 on 2 env "${mpi[@]//@/1}" "$peer" && expect err COTERIE_MEET_AT
peers '2 3' "${mpi[@]}" COTERIE_MEET_AT=n02:7070

echo "a Kubernetes indexed job's variables"
peers '1 2 3' JOB_COMPLETION_INDEX=@ COTERIE_SIZE=3 COTERIE_MEET_AT=job-0.service:7070

echo 'beyond loopback, a secret or COTERIE_INSECURE is needed'
unset COTERIE_SECRET
own=(COTERIE_RANK=@ COTERIE_SIZE=2 COTERIE_MEET_AT=10.0.0.1:7070)
run 1 on 1 env "${own[@]//@/0}" "$peer" && expect err 'secret.*insecure'
run 1 on 2 env "${own[@]//@/1}" "$peer" && expect err 'secret.*insecure'
run 1 on 1 env "${slurm[@]//@/0}" "$peer" && expect err 'secret.*insecure'
peers '1 2' "${own[@]}" COTERIE_INSECURE=1

echo 'a rank is replaced on another host'
own=(COTERIE_INSECURE=1 COTERIE_SIZE=2 COTERIE_MEET_AT=10.0.0.1:7070)
on 1 env "${own[@]}" COTERIE_RANK=0 "$peer" 1 >out.survivor 2>err.survivor &
run 137 on 2 env "${own[@]}" COTERIE_RANK=1 "$peer" 1
run 0 on 3 env "${own[@]}" COTERIE_RANK=1 "$peer" 1
finish 0 $! && cat out.survivor >>out && expect_peers out 2 1
