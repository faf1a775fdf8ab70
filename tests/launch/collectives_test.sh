#!/usr/bin/env bash
# Collectives on 48 ranks of one host, and on 4 hosts of 2 ranks whose wires are slow.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
isolate
enter_scratch

echo '48 ranks keep no more than 16 links each'
run 0 "$coterie" launch -n 48 -- "$peer" 100000
expect out 'rank [0-9]+ has ([0-9]|1[0-6]) links' 48
grep 'rank 0 has' out

need tc
make_hosts 4
for host in 1 2 3 4; do
  on $host tc qdisc add dev wire root tbf rate 1gbit burst 256kb latency 50ms || skip 'this kernel cannot limit a rate'
done
sent_by() { on "$1" cat /proc/net/dev | awk '$1 == "wire:" { print $10 }'; }

echo 'a large all-reduce leaves each host about twice, not for each rank'
floats=4000000 started=()
: >out && : >err
for rank in {0..7}; do
  on $((rank / 2 + 1)) env COTERIE_SECRET=sesame COTERIE_RANK="$rank" COTERIE_SIZE=8 COTERIE_MEET_AT=10.0.0.1:7070 \
    "$peer" $floats >>out 2>>err &
  started+=($!)
done
for process in "${started[@]}"; do finish 0 "$process"; done
expect out 'rank [0-9] has' 8
grep 'rank 0 has' out
for host in 1 2 3 4; do
  percent=$(($(sent_by $host) * 100 / (4 * floats)))
  echo "host $host sent $percent% of the tensor"
  # Packet headers add a twentieth.
  ((percent >= 100 && percent <= 230)) || fail "host $host sent $percent% of the tensor"
done
