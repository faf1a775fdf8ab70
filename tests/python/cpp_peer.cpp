// The C++ member of a group whose others are Python's.

#include <coterie/coterie.hpp>

#include <array>
#include <iostream>

namespace co = coterie;

int main() try {
  co::Runtime runtime;
  const co::Server server = runtime.wait(co::Server::start(co::ServerOptions::from_environment()));
  const co::Group all = runtime.wait(server.session().group("all"));
  std::array numbers{1, all.rank()};
  runtime.drive(all.all_reduce_into(numbers, numbers));
  std::cout << "c++ " << numbers[0] << ' ' << numbers[1] << '\n';
  runtime.wait(server.stop());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
