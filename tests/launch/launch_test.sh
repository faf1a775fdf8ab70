#!/usr/bin/env bash
# `coterie launch`, mostly with shell commands for ranks.
# shellcheck disable=SC2016 # the ranks expand their own variables
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
enter_scratch
set -m # without job control, what runs in the background would ignore SIGINT and SIGQUIT

launch() { "$coterie" launch "$@"; }
# in_background ARGUMENT...: sets `launcher`.
in_background() {
  rm -f out err pids
  "$coterie" launch "$@" >out 2>err &
  launcher=$!
}
state_of() { sed 's/.*) \(.\).*/\1/' "/proc/$1/stat" 2>/dev/null || echo gone; }
all_in_state() { while read -r process; do [[ $(state_of "$process") =~ $1 ]] || return 1; done <pids; }
all_gone() { all_in_state 'gone|Z'; }

echo 'a bad command line'
run 2 launch -- true && expect err 'ranks.* is required'
run 2 launch -n 0 -- true && expect err "'0'"
run 2 launch -n 2 && expect err 'after it a program'
run 2 launch -n 2 true && expect err "'--', and after it a program"
run 2 launch -n 2 --restart=1 -- true && expect err "'--restart' is not expected"
run 2 launch -n 2 --restarts -1 -- true && expect err 'restarts'
run 2 launch -n 2 --grace 2000m -- true && expect err 'over a day'

echo 'a program that cannot run is reported once, and not restarted'
run 127 launch -n 3 --restarts 2 -- ./absent && same "$(<err)" "coterie launch: cannot run './absent': No such file or directory"
touch plain && run 126 launch -n 3 -- ./plain && expect err 'Permission denied'

echo 'each rank gets its place, its words as they are, and a prefix'
run 0 launch -n 3 -- sh -c 'echo "$COTERIE_RANK/$COTERIE_SIZE/$COTERIE_RESTART_COUNT $*"; printf "$COTERIE_MEET_AT" >&2' \
  sh '[a,b]' -n -- --help ''
for rank in 0 1 2; do expect out "^\[$rank\] $rank/3/0 \[a,b\] -n -- --help $"; done
expect err '^\[.\] 127\.0\.0\.1:[1-9][0-9]*$' 3 && same "$(cut -c5- err | sort -u | wc -l)" 1

echo 'with --keep-going the others run on, and a restarted rank keeps its port'
run 3 launch -n 3 --keep-going -- sh -c '[ "$COTERIE_RANK" != 1 ] || { echo $$ >failed.tmp; mv failed.tmp failed; exit 3; }
  until [ -e failed ] && ! kill -0 "$(cat failed)" 2>/dev/null; do sleep 0.05; done; sleep 0.2; echo finished'
expect out 'finished' 2 && expect err 'rank 1 .* 3'
run 0 launch -n 2 --restarts 1 -- sh -c 'echo "$COTERIE_LISTEN"; [ "$COTERIE_RESTART_COUNT" = 1 ]'
expect out '127\.0\.0\.1:[1-9]' 4 && same "$(cut -c5- out | sort -u | wc -l)" 2 && same "$(sort -u out | wc -l)" 2

echo 'only rank 0 reads the input, and ranks inherit nothing of the launcher'
run 0 launch -n 2 -- cat <<<'hello' && same "$(<out)" '[0] hello'
inherited='grep -E "^Sig(Blk|Ign)" /proc/self/status; ls /proc/self/fd'
run 0 bash -c "$inherited" && mv out direct
run 0 launch -n 2 -- bash -c "$inherited" && same "$(sed -n 's/^\[1\] //p' out)" "$(<direct)"

echo 'lines stay whole and in order, on one stream or two'
chatter='seq 5000; for i in 1 2 3; do head -c 70000 /dev/zero | tr "\0" "$COTERIE_RANK"; echo; done >&2'
launch -n 3 -- sh -c "$chatter" 2>&1 | cat >merged
for rank in 0 1 2; do
  same "$(sed -n "s/^\[$rank\] \(.\{1,4\}\)$/\1/p" merged | cksum)" "$(seq 5000 | cksum)"
  same "$(grep -E "^\[$rank\] $rank+$" merged | awk 'length == 70004' | wc -l)" 3
done
run 0 launch -n 1 -- head -c 3000000 /dev/zero && same "$(tr -cd '\0' <out | wc -c)" 3000000

echo 'a progress bar shows before its line ends'
"$coterie" launch -n 1 -- sh -c 'printf "\r1/3\r2/3"; until [ -e seen ]; do sleep 0.05; done; printf "\r3/3\nend\r\r\n"' >out &
eventually grep -q '\[0\] 2/3' out
touch seen
finish 0 $! && same "$(<out)" $'[0] 1/3\r[0] 2/3\r[0] 3/3\r\n[0] end\r\r'

echo 'a reader that leaves ends the ranks, as in a pipeline; lost output is a failure'
run 141 bash -c 'set -o pipefail; env --default-signal=PIPE "$coterie" launch -n 2 -- yes | head -n 1'
run 1 sh -c '"$coterie" launch -n 1 -- echo hello >/dev/full' && expect err "cannot write the ranks' output"

echo 'the first failure ends the others, and gives the exit code'
run 7 launch -n 3 -- sh -c '
  if [ "$COTERIE_RANK" = 1 ]; then until [ -e ready0 ] && [ -e ready2 ]; do sleep 0.02; done; echo why >&2; exit 7; fi
  trap "echo told; exit 9" TERM; touch "ready$COTERIE_RANK"; sleep 200 & wait'
expect out told 2 && same "$(head -n 2 err)" $'[1] why\ncoterie launch: rank 1 exited with code 7'
run 137 launch -n 1 -- sh -c 'kill -KILL $$' && expect err 'rank 0 was ended by signal 9'
run 5 env --ignore-signal=CHLD "$coterie" launch -n 1 -- sh -c 'exit 5'

echo 'a rank that succeeds early disturbs nobody'
run 0 launch -n 2 -- sh -c '
  if [ "$COTERIE_RANK" = 0 ]; then echo $$ >early.new; mv early.new early; exit; fi
  until [ -e early ] && [ ! -e "/proc/$(cat early)" ]; do sleep 0.02; done; echo late'
expect out '^\[1\] late'

echo 'restarts are counted for each rank, and bounded'
run 0 launch -n 2 --restarts 2 -- sh -c 'echo "$COTERIE_RESTART_COUNT"; [ "$COTERIE_RESTART_COUNT" = 2 ]'
same "$(sort out | tr '\n' ' ')" '[0] 0 [0] 1 [0] 2 [1] 0 [1] 1 [1] 2 ' && expect err 'restart [12] of 2' 4
run 3 launch -n 1 --restarts 2 -- sh -c 'echo try; exit 3' && expect out try 3

echo 'what a dead rank started is killed when it restarts'
in_background -n 1 --restarts 1 -- sh -c '
  if [ "$COTERIE_RESTART_COUNT" = 0 ]; then sleep 200 & echo $! >pids; exit 1; fi; echo again; exec sleep 200'
eventually has out again && eventually all_gone
kill -TERM $launcher && finish 143 $launcher

echo 'signals are forwarded, and no rank is restarted after one'
for signal in HUP INT QUIT TERM USR1 USR2; do
  # A signal that was ignored when this script began stays ignored.
  [[ $(bash -c "trap 'echo caught' $signal; kill -$signal \$\$") == caught ]] || continue
  code=4 && [[ $signal != USR* ]] || code=0
  in_background -n 2 --restarts 1 -- bash -c "ulimit -c 0; trap 'echo got $signal; exit $code' $signal; echo ready
                                              while :; do sleep 0.05; done"
  eventually has out ready 2
  kill "-$signal" $launcher && finish $code $launcher
  expect out "got $signal" 2 && expect out ready 2
done

echo 'ranks stop and continue with the launcher'
in_background -n 2 -- sh -c 'echo $$ >>pids; exec sleep 200'
eventually has pids . 2
if (((0x$(sed -n 's/^SigIgn:\t//p' "/proc/$launcher/status") >> ($(kill -l TSTP) - 1) & 1) == 0)); then
  echo $launcher >>pids
  (kill -TSTP $launcher && eventually all_in_state T && kill -CONT $launcher && eventually all_in_state 'S|R')
fi
kill -TERM $launcher && eventually all_gone

echo 'a rank that will not end is killed after the grace, or at a second signal'
stubborn='trap "echo refused" TERM; echo $$ >>pids; while :; do sleep 0.05; done'
in_background -n 2 --grace 100ms -- sh -c "$stubborn"
eventually has pids . 2
kill -TERM $launcher && finish 137 $launcher
expect err 'did not end in time' 2 && { all_gone || fail 'a rank is left'; }
in_background -n 2 --grace 60m -- sh -c "$stubborn"
eventually has pids . 2
kill -TERM $launcher && eventually has out refused 2
kill -TERM $launcher && finish 137 $launcher

echo 'a reader that stalls does not keep signals from the ranks'
mkfifo stalled && exec 3<>stalled && rm pids
"$coterie" launch -n 1 --grace 100ms -- sh -c 'head -c 500000 /dev/zero | tr "\0" "\n" & echo $$ >pids; exec yes' >stalled 2>err &
launcher=$!
eventually has pids . && eventually all_in_state S
kill -TERM $launcher && wait $launcher && fail 'it succeeded'
all_gone || fail 'a rank is left'
exec 3<&-

echo 'nothing is left behind, whoever is killed'
family='echo $PPID >keeper; echo $$ >>pids; sleep 200 & echo $! >>pids
        (setsid sh -c "trap \"\" TERM; echo \$\$ >>pids; exec sleep 200" &)
        until [ -e leave ]; do sleep 0.05; done'
for victim in launcher group keeper nobody; do
  in_background -n 2 --grace 100ms -- sh -c "$family"
  eventually has pids . 6
  case $victim in
    launcher) kill -KILL $launcher && finish 137 $launcher && cat keeper >>pids && eventually all_gone ;;
    group) kill -KILL -- -$launcher && finish 137 $launcher && cat keeper >>pids && eventually all_gone ;;
    keeper) kill -KILL "$(<keeper)" && finish 137 $launcher ;;
    nobody) touch leave && finish 0 $launcher ;;
  esac
  all_gone || fail "a process is left when $victim is killed"
done

echo 'peers find each other, also in two runs at once'
"$coterie" launch -n 2 -- "$peer" >out.other 2>err.other &
run 0 launch -n 4 -- "$peer" && expect_peers out 4
finish 0 $! && expect_peers out.other 2
run 0 launch -n 1 -- "$peer" && expect_peers out 1

echo 'a restarted peer rejoins, rank 0 too'
for victim in 2 0; do
  run 0 launch -n 3 --restarts 1 -- "$peer" $victim
  expect_peers out 3 1 && expect out "task:$victim" 2 && expect err 'restart 1 of 1'
done
