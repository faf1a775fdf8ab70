#!/usr/bin/env bash
# `coterie cluster` and `coterie worker`, with their places in the environment.
# shellcheck disable=SC2016 # the ranks expand their own variables
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
enter_scratch

echo 'the cluster of a file'
printf 'worker=h1:1,h2:2\r\nps=3@[::1]:3\r\n' >spec
jobs='{"ps":{"3":"[::1]:3"},"worker":["h1:1","h2:2"]}'
run 0 "$coterie" cluster spec && same "$(<out)" "{\"cluster\":$jobs}"
cp out spec.json && run 0 "$coterie" cluster spec.json && same "$(<out)" "$(<spec.json)"
run 1 "$coterie" cluster absent.json && expect err absent.json

echo 'the cluster of the environment'
config="{\"cluster\":$jobs,\"task\":{\"type\":\"ps\",\"index\":3}}"
run 0 env TF_CONFIG="$config" "$coterie" cluster && same "$(<out)" "$config"
run 1 env TF_CONFIG="${config/cluster/clutser}" "$coterie" cluster && expect err "TF_CONFIG.*'clutser'"
run 0 env SLURM_PROCID=2 SLURM_JOB_NODELIST='n[09-10]' SLURM_TASKS_PER_NODE=2,1 COTERIE_PORT=7070 "$coterie" cluster
same "$(<out)" '{"cluster":{"worker":["n09:7070","n09:7071","n10:7070"]},"task":{"type":"worker","index":2}}'

echo 'there is no silent single-node mode'
run 1 "$coterie" cluster && expect err 'no launcher'
run 1 "$peer" && expect err 'no launcher'
run 1 "$coterie" worker --from-environment && expect err 'no launcher'
run 1 env COTERIE_RANK=0 "$coterie" worker && expect err COTERIE_SIZE

echo 'where only ranks are known, the tasks meet; what they print serves as TF_CONFIG'
run 0 "$coterie" launch -n 3 -- "$coterie" cluster
for rank in 0 1 2; do expect out "^\[$rank\] .*\"index\":$rank}}$"; done
same "$(sed 's/^....//; s/"task".*//' out | sort -u | wc -l)" 1
run 1 "$coterie" launch -n 1 -- env COTERIE_SIZE=2 "$coterie" cluster --connect-timeout 200ms
expect err 'coterie cluster: .*1'

echo 'two processes that claim one task'
run 1 "$coterie" launch -n 3 -- sh -c 'COTERIE_RANK=$((COTERIE_RANK > 0)) exec "$peer"'
grep -qE 'peer: .*task.1' err || fail 'the task is not named'

echo 'workers take their places, with the secret and the transport of the environment'
echo sesame >key
COTERIE_SECRET_FILE=key COTERIE_TRANSPORT=tcp "$coterie" launch -n 2 -- "$coterie" worker >out.workers 2>err.workers &
launcher=$!
eventually has out.workers '^\[.\] /job:worker/replica:0/task:. of worker=' 2
cluster=$(sed -n 's/^\[1\] .*task:1 of //p' out.workers)
expect out.workers "^\[1\] listening on ${cluster#*,}$"
fill=("$coterie" run --cluster "$cluster" --on /task:1 Fill --attr shape=2 --attr value=1 -o filled.npy)
run 1 "${fill[@]}" && expect err secret
run 0 env COTERIE_SECRET=sesame "${fill[@]}" --transport tcp
run 0 env COTERIE_SECRET_FILE=key "${fill[@]}" --transport auto
run 1 env COTERIE_SECRET_FILE=key COTERIE_TRANSPORT=pigeon "${fill[@]}" && expect err 'COTERIE_TRANSPORT.*pigeon'
run 2 "${fill[@]}" --transport pigeon && expect err 'auto, tcp or shm'
run 2 "$coterie" worker --transport pigeon && expect err 'auto, tcp or shm'
kill -TERM $launcher && finish 0 $launcher

echo 'a worker that waits for the others can be stopped'
"$coterie" launch -n 1 -- sh -c 'echo "$COTERIE_MEET_AT"; COTERIE_SIZE=2 exec "$coterie" worker --connect-timeout 60m' \
  >out.waiting 2>err.waiting &
launcher=$!
eventually has out.waiting 127.0.0.1
port=$(sed 's/.*://' out.waiting)
eventually grep -q "0100007F:$(printf %04X "$port") 00000000:0000 0A" /proc/net/tcp
kill -TERM $launcher && finish 0 $launcher && expect err.waiting 'stopping on SIGTERM'

echo 'with --listen, a worker stands alone'
COTERIE_RANK=junk "$coterie" worker --listen 127.0.0.1:0 >out.alone 2>err.alone &
eventually has out.alone '^listening on'
kill -TERM $! && finish 0 $! && expect out.alone .
