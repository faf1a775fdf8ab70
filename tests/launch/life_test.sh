#!/usr/bin/env bash
# The life of a process: forks, exits and limits. life.cpp has the cases.
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
enter_scratch

# start_worker [OPTION...]: sets `worker` to its process, and `address`.
start_worker() {
  : >out.worker
  "$coterie" worker --listen 127.0.0.1:0 --log-level error "$@" >out.worker 2>err.worker &
  worker=$!
  eventually has out.worker '^listening on '
  address=$(sed -n 's/^listening on //p' out.worker)
}
stop_worker() { kill -TERM "$worker" && finish 0 "$worker"; }

for transport in shm tcp; do
  echo "a child neither hides its parent's death nor shares its tensors, over $transport"
  COTERIE_TRANSPORT=$transport run 0 "$coterie" launch -n 2 -- "$peer" orphan
  COTERIE_TRANSPORT=$transport run 0 "$coterie" launch -n 2 -- "$peer" inherit
done

# A sanitizer needs descriptors and address space of its own, and takes a forked child's memory for a leak.
[[ -z ${LAUNCH_TEST_SANITIZED:-} ]] || exit 0

echo 'a rank with no descriptor left is named, with the remedy'
run 0 "$coterie" launch -n 8 -- "$peer" few_files 7

echo 'a worker that runs out of memory fails ops, serves on, and gives the memory back'
start_worker
run 0 "$peer" exhaust "$address" "$worker"
stop_worker

echo 'freed tensors and holes starve nothing'
run 0 "$peer" spares

echo 'more threads than OpenBLAS was built for'
start_worker --threads 400
run 0 "$peer" multiply "$address"
stop_worker
[[ ! -s err.worker ]] || fail 'the worker complained'

need openssl
echo 'a static runtime may be in a TLS handshake when main returns'
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out own.pem -days 1 \
  -subj /CN=test -addext subjectAltName=IP:127.0.0.1 2>/dev/null
COTERIE_TLS_CERTIFICATE=own.pem COTERIE_TLS_KEY=key.pem COTERIE_TLS_AUTHORITY=own.pem start_worker
for _ in {1..20}; do run 0 "$peer" exit "$address" own.pem key.pem; done
stop_worker
