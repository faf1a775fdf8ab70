#!/usr/bin/env bash
# A host that falls silent while bytes are on their way to it, beside a rank that only stalls. It takes three minutes,
# all but idle, and so runs only if DEAD_HOST_TEST is set.
wanted=${DEAD_HOST_TEST:-}
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
[[ -n $wanted ]] || skip 'set DEAD_HOST_TEST=1 to run it'
isolate
enter_scratch
make_hosts 3

export COTERIE_SECRET=sesame COTERIE_SIZE=2
# pair NAME PORT HOST: rank 0 runs on host 1, and rank 1 on that host.
pair() {
  on "$3" env COTERIE_RANK=1 COTERIE_MEET_AT="10.0.0.1:$2" sh -c "echo \$\$ >$1.pid; exec $peer outlast" >/dev/null 2>&1 &
  on 1 env COTERIE_RANK=0 COTERIE_MEET_AT="10.0.0.1:$2" "$peer" outlast >"out.$1" 2>"err.$1" &
  eventually has "out.$1" joined
}
pair stalled 7070 2
patient=$!
pair dead 7071 3
bereft=$!

kill -STOP "$(<stalled.pid)"
on 1 ip neighbour replace 10.0.0.3 dev wire nud permanent lladdr "$(on 3 ip -br link show wire | awk '{ print $3 }')"
on 3 ip address flush dev wire
SECONDS=0
finish 1 "$bereft"
echo "the dead host was noticed after $SECONDS s"
((SECONDS <= 150)) || fail 'that is too late'
expect err.dead 'task:1: its host has not answered'
sleep 30
kill -0 "$patient" || fail 'a rank that only stalls was lost'
