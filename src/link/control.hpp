#pragma once

#include <coterie/base/promise.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "link/handshake.hpp"
#include "wire/requests.hpp"

namespace coterie::detail {

/// One end of a Cap'n Proto RPC connection, without I/O: bytes and calls go in, bytes and calls come out. Each method
/// is one turn of a KJ event loop of its own, on the calling thread; no KJ object is touched outside one, and no other
/// code runs inside one.
class Control {
 public:
  struct Incoming {
    std::uint64_t number;
    Request request;
  };
  /// What a turn leaves for the link to do.
  struct Actions {
    std::vector<std::byte> bytes{};
    std::vector<Incoming> calls{};
    bool broken = false;
  };

  /// The dialler makes calls, and the acceptor answers them; after a `Greet`, both do both.
  explicit Control(Side side);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  Actions receive(std::span<const std::byte> bytes);
  Actions call(const Request& request, Promise<Reply> promise);
  Actions answer(std::uint64_t number, Result<Reply> reply);
  /// Fails the calls that have no answer yet.
  void fail(const Error& error);

 private:
  class Bridge;
  std::unique_ptr<Bridge> bridge_;
};

}  // namespace coterie::detail
