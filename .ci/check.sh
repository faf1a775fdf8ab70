# shellcheck shell=bash
# For scripts that make several checks, and go on after a failure. .ci/report reads the lines that this prints.

status=0

# check NAME COMMAND...
check() {
  if "${@:2}"; then echo "check ok: $1"; else echo "check FAILED: $1" && status=1; fi
}

all_passed() { ((status == 0)); }
