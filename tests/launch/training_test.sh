#!/usr/bin/env bash
# docs/examples/training.cpp, in its `small` or its `full` form, with rank 1 killed half-way.
# shellcheck disable=SC2016 # the ranks expand their own variables
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
if [[ $3 == full ]]; then
  [[ -d /usr/share/datasets/fashion-mnist ]] || skip 'dataset-fashion-mnist is not installed'
  options=() steps=3000 least=8500 total=10000
else
  options=(--generate 60 --steps 40) steps=40 least=8 total=10
fi
enter_scratch

# The replacement is held back until the others have regrouped without it.
run 0 "$coterie" launch -n 3 --restarts 1 -- sh -c '
  until [ "$COTERIE_RESTART_COUNT" = 0 ] || grep -q ": 2 ranks" out; do sleep 0.05; done
  exec "$peer" --kill 1 "$@"' sh "${options[@]}"
cat out err

same "$(<err)" 'coterie launch: rank 1 was ended by signal 9 (Killed); restart 1 of 1'
expect out '^\[[02]\] step [0-9]+: .*task:1' 2
expect out '^\[[02]\] step [0-9]+: 2 ranks' 2
joined=$(sed -n 's/^\[1\] step \([1-9][0-9]*\): 3 ranks.*/\1/p' out)
((joined >= steps / 2 - 1)) || fail 'the replacement did not get the step of the others'
expect out norm 3 && same "$(sed -n 's/.* norm //p' out | sort -u | wc -l)" 1
right=$(sed -n "s/^\[1\] \([0-9]*\) of $total right/\1/p" out)
((right >= least)) || fail "only $right of $total are right"
