#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/kernel/registry.hpp>

namespace coterie {

/// `coterie worker` with your own ops: the whole of a `main`. It takes that command's flags, with or without the word
/// `worker` before them, prints `listening on HOST:PORT`, and serves until a signal: SIGTERM drains it, and
/// SIGINT or a second signal stops it.
///
/// Returns the exit code: 0 after a signal, 2 for a bad command line, and 1 for any other failure, which it prints.
/// Unlike the rest of Coterie it handles signals (those two and SIGPIPE) while it runs, and logs to standard error,
/// from a thread of its own.
int worker_main(int argc, char** argv, Registry ops = Registry::standard());

}  // namespace coterie
