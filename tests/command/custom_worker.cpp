// A user's own worker program. To save building a second, it also runs the stuck jobs.

#include <coterie/server/worker_main.hpp>

#include "stuck_jobs.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

namespace co = coterie;

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "stuck-client") run_stuck_client(argv[2], std::stod(argv[3]));
  if (mode == "stuck-peer") run_stuck_peer(argv[2]);
  if (mode.starts_with("stuck-")) return 1;

  co::Registry ops;
  add_stuck_ops(ops);
  ops.add(odd_name, [] {});
  ops.add("ListFiles", [] {
    if (std::system("ls -l /proc/self/fd/ >inherited") != 0) throw std::runtime_error("ls failed");
  });
  ops.add("Twice", [](co::Tensor x) {
    for (float& value : x.mutable_values<float>()) value *= 2;
    return x;
  });
  ops.add("Check", [](co::Call& call) {
    if (!call.attr<bool>("ok")) throw std::runtime_error("two\nlines \x1b[31min red");
  });
  ops.add("Hang", [] {
    std::puts("hanging");
    std::fflush(stdout);
    while (true) pause();
  });
  return co::worker_main(argc, argv, std::move(ops));
}
