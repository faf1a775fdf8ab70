#!/usr/bin/env bash
# The programs, with certificates that are made by the very commands of docs/security.md. usage: tls_test.sh COTERIE
here=$(dirname "$(realpath "$0")")
set -- "$1" "$1"
# shellcheck source=tests/launch/common.sh
source "$here/../launch/common.sh"
need openssl
enter_scratch
PATH=$(dirname "$coterie"):$PATH

# recipe FIRST_WORDS: the page's block of commands that starts so.
recipe() { sed -n "/^$1/,/^\`\`\`/p" "$here/../../docs/security.md" | sed '$d'; }
run 0 eval "$(recipe 'umask 077')"

"$coterie" worker --listen 127.0.0.1:0 --tls-certificate node1.pem --tls-key node1.key --tls-authority ca.pem \
  >worker.out 2>worker.log &
eventually has worker.out '^listening on '
port=$(sed 's/.*://' worker.out)
use() { coterie run --cluster "worker=$1:$port" --on /task:0 Range --attr limit=3 -o x.npy "${@:2}"; }
alice=(--tls-certificate alice.pem --tls-key alice.key --tls-authority ca.pem)

run 0 use 127.0.0.1 "${alice[@]}" --transport tcp
COTERIE_TLS_CERTIFICATE=alice.pem COTERIE_TLS_KEY=absent COTERIE_TLS_AUTHORITY=ca.pem \
  run 0 use 127.0.0.1 --tls-key alice.key
run 1 use 127.0.0.1
expect err 'the peer uses TLS, and this side does not'
run 1 use localhost "${alice[@]}"
expect err 'wrong name: it is for node1.example.org, 127.0.0.1, not localhost'
eventually has worker.log 'refused this side.s certificate .CN=node1. as having the wrong name'
run 0 use localhost "${alice[@]}" --tls-peer-name node1.example.org

# A certificate's holder is no authority.
run 0 openssl req -x509 -newkey ed25519 -noenc -subj /CN=guest -keyout guest.key -out guest.pem -CA alice.pem -CAkey alice.key
cat alice.pem >>guest.pem
run 1 use 127.0.0.1 --tls-certificate guest.pem --tls-key guest.key --tls-authority ca.pem
expect err 'the peer refused this side.s certificate'

# Nothing that is left empty turns TLS off.
run 2 coterie worker --tls-certificate ''
COTERIE_TLS_CERTIFICATE='' run 1 coterie worker
expect err 'COTERIE_TLS_CERTIFICATE: it is set, but empty'

run 0 eval "$(recipe 'issue job ')"
expect out '"cluster"' 2
COTERIE_TLS_PEER_NAME=elsewhere run 1 coterie launch -n 2 -- coterie cluster
grep -q 'wrong name' err || fail 'the ranks did not use TLS'
