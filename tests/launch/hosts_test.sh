#!/usr/bin/env bash
# Three hosts with addresses of their own, as network namespaces on a bridge, with each launcher's variables.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
isolate
enter_scratch
make_hosts 3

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

export COTERIE_SECRET=sesame

echo 'Slurm ranks the nodes by their topology, and not in the order of their list'
nodes=(2 2 0 0 1 1) started=()
: >out && : >err
for rank in "${!nodes[@]}"; do
  on $((nodes[rank] + 1)) env "${slurm[@]//@/$rank}" 'SLURM_STEP_TASKS_PER_NODE=2(x3)' SLURM_NODEID="${nodes[rank]}" \
    SLURM_LOCALID=$((rank % 2)) "$peer" >>out 2>>err &
  started+=($!)
done
for process in "${started[@]}"; do finish 0 "$process"; done
expect out 'rank [0-5] of 6 sum 63 ' 6

echo 'an operator gives rank 0 localhost, and a service link sets COTERIE_PORT'
pods=(WORLD_SIZE=2 MASTER_PORT=23456 COTERIE_PORT=tcp://10.96.0.7:7070 COTERIE_CONNECT_TIMEOUT=2m)
on 1 env "${pods[@]}" RANK=0 MASTER_ADDR=localhost "$coterie" cluster >out.first 2>err.first &
run 0 on 2 env "${pods[@]}" RANK=1 MASTER_ADDR=n01 "$coterie" cluster
finish 0 $! && expect out '"n01:23456","10\.0\.0\.2:[0-9]+"'

echo 'without a secret, each says what it listened on and whom it tried'
run 1 on 1 env -u COTERIE_SECRET "${pods[@]}" COTERIE_CONNECT_TIMEOUT=200ms RANK=0 MASTER_ADDR=localhost "$coterie" cluster
expect err 'task:1 did not register within 200 ms.*listened on 127\.0\.0\.1:23456, which no other host can reach'
run 1 on 2 env "${pods[@]}" COTERIE_CONNECT_TIMEOUT=200ms RANK=1 MASTER_ADDR=n01 "$coterie" cluster
expect err 'cannot reach n01:23456 within 200 ms.*task:1 listened on '

echo 'a variable says where a task is to be reached'
own=(COTERIE_SIZE=2 COTERIE_MEET_AT=10.0.0.1:7070)
on 2 env "${own[@]}" COTERIE_RANK=1 COTERIE_ADVERTISE=n02 "$peer" >out.second 2>err.second &
run 0 on 1 env "${own[@]}" COTERIE_RANK=0 "$peer"
finish 0 $! && expect out 'worker=10\.0\.0\.1:7070,n02:[0-9]+$'

if command -v python3 >/dev/null; then
  echo "a proxy on rank 0's host passes connections on from loopback"
  on 1 python3 "${script%/*}/proxy.py" 10.0.0.1 15006 7070 &
  on 2 env "${own[@]}" COTERIE_RANK=1 COTERIE_MEET_AT=10.0.0.1:15006 "$peer" >out.second 2>err.second &
  run 0 on 1 env "${own[@]}" COTERIE_RANK=0 "$peer"
  finish 0 $! && expect out 'worker=10\.0\.0\.1:7070,10\.0\.0\.2:[0-9]+$'
fi

echo 'names that have only IPv6 addresses'
for host in 1 2 3; do
  on $host ip address add "fd00::$host/64" dev wire nodad || skip 'this kernel has no IPv6'
  printf 'fd00::%s six%s\n' 1 1 2 2 3 3 >>"hosts$host"
done
peers '1 2 3' JOB_COMPLETION_INDEX=@ COTERIE_SIZE=3 COTERIE_MEET_AT=six1:7070
expect out 'worker=six1:7070,\[fd00::2\]:[0-9]+,\[fd00::3\]:[0-9]+$' 3
peers '1 1 2 3' "${slurm[@]}" 'SLURM_STEP_NODELIST=six[1-3]'
