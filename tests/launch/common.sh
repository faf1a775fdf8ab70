#!/usr/bin/env bash
# What the scripts in this folder share. They take the coterie program and a peer program, and run in a scratch folder.
set -euo pipefail

coterie=$(realpath "$1") peer=$(realpath "$2")
script=$(realpath "$0")
export coterie peer
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin

# The tests themselves may be running under a launcher.
for name in $(compgen -e); do
  case $name in
    COTERIE_* | SLURM_* | SRUN_* | SBATCH_* | OMPI_* | PMI_* | PMIX_* | TORCHELASTIC_* | MASTER_*) unset "$name" ;;
  esac
done
unset TF_CONFIG RANK WORLD_SIZE LOCAL_WORLD_SIZE JOB_COMPLETION_INDEX

skip() {
  echo "skipped: $*"
  exit 77
}

need() {
  for program; do command -v "$program" >/dev/null || skip "$program is not installed"; done
}

# Runs the script again as the first process of namespaces of its own: it has no network but its own loopback, the
# host's name is `host`, and whatever it starts ends with it.
isolate() {
  if [[ -z ${LAUNCH_TEST_ISOLATED:-} ]]; then
    need unshare ip mount hostname
    local command=(unshare --net --uts --mount --pid --fork --kill-child --mount-proc)
    "${command[@]}" true 2>/dev/null || skip "namespaces need root"
    LAUNCH_TEST_ISOLATED=1 exec "${command[@]}" "$script" "$coterie" "$peer"
  fi
  ip link set lo up
  hostname host
}

# name_hosts LINE...: after `isolate` and `enter_scratch`, the only names that resolve.
name_hosts() {
  printf '%s\n' '127.0.0.1 localhost' "$@" >hosts
  mount --bind hosts /etc/hosts
}

# After `isolate` and `enter_scratch`: `make_hosts COUNT` makes hosts from n01 on, on a bridge.
# `on NUMBER COMMAND...` runs on one.
make_hosts() {
  local host
  need nsenter
  name_hosts '10.0.0.1 n01 job-0.service' '10.0.0.2 n02' '10.0.0.3 n03' '10.0.0.4 n04' '10.0.0.9 host'
  ip link add switch type bridge || skip 'this kernel has no bridges'
  ip address add 10.0.0.9/24 dev switch
  ip link set switch address 02:00:00:00:00:09 up
  for ((host = 1; host <= $1; ++host)); do
    unshare --net --mount --uts sleep infinity &
    holders[host]=$!
    eventually grep -qx sleep "/proc/$!/comm"
    ip link add "port$host" type veth peer name wire netns $! || skip 'this kernel has no veth'
    ip link set "port$host" master switch up
    # As on Debian, a host's own name stands there for a loopback address.
    sed "s/^10.0.0.$host n0$host/127.0.1.1 n0$host\n10.0.0.$host self/" hosts >"hosts$host"
    on "$host" sh -ec "hostname n0$host; mount --bind hosts$host /etc/hosts
                     ip address add 10.0.0.$host/24 dev wire; ip link set wire up; ip link set lo up"
  done
}

on() { nsenter --target "${holders[$1]}" --net --mount --uts --wd="$scratch" "${@:2}"; }

enter_scratch() {
  scratch=$(mktemp -d)
  trap leave_scratch EXIT
  cd "$scratch"
}

leave_scratch() {
  local job
  for job in $(jobs -p); do { disown "$job" && kill -KILL "$job"; } 2>/dev/null || true; done
  rm -rf "$scratch"
}

fail() {
  echo "FAILED at line ${BASH_LINENO[-2]}: $*"
  tail -n 40 out* err* ./*.log 2>/dev/null || true
  exit 1
}

# run CODE COMMAND...: it must exit with that code. Its output goes to the files `out` and `err`.
run() {
  local code=0
  "${@:2}" >out 2>err || code=$?
  ((code == $1)) || fail "exit code $code, not $1: ${*:2}"
}

# finish CODE PROCESS: the same for one that runs in the background.
finish() {
  local code=0
  wait "$2" 2>/dev/null || code=$?
  ((code == $1)) || fail "exit code $code, not $1"
}

# has FILE PATTERN [COUNT]: that many lines match, by default one.
has() { (($(grep -cE -- "$2" "$1") == ${3:-1})); }
expect() { has "$@" || fail "$1 has not ${3:-1} lines like '$2'"; }
same() { [[ $1 == "$2" ]] || fail "'$1' is not '$2'"; }

eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" 2>/dev/null; do
    ((SECONDS < deadline)) || fail "it never came true: $*"
    sleep 0.05
  done
}

# expect_peers FILE SIZE [GENERATION]: each rank of the peer program has reported the same cluster and the right sum.
expect_peers() {
  local rank
  for ((rank = 0; rank < $2; ++rank)); do
    expect "$1" "rank $rank of $2 sum $(((1 << $2) - 1)) generation ${3:-0} cluster "
  done
  ((${3:-0} > 0)) || same "$(sed -n 's/.* cluster //p' "$1" | sort -u | wc -l)" 1
}
