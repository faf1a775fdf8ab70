// A user's own worker program.

#include <coterie/server/worker_main.hpp>

#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <string>
#include <utility>

namespace co = coterie;

int main(int argc, char** argv) {
  co::Registry ops;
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
