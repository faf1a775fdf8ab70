#include <iostream>
#include <map>
#include <string>

#include "examples.hpp"

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)()> examples{{"host_scheduler", host_scheduler},
                                                   {"frame_loop", frame_loop},
                                                   {"asio_server", asio_server},
                                                   {"own_device", own_device},
                                                   {"interop", interop}};
  if (argc != 2 || !examples.contains(argv[1])) {
    std::cerr << "usage: embedding EXAMPLE, which is one of:\n";
    for (const auto& example : examples) std::cerr << "  " << example.first << '\n';
    return 2;
  }
  examples.at(argv[1])();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
