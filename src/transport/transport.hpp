#pragma once

#include <coterie/base/asio.hpp>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <system_error>

#include "cluster/address.hpp"

namespace coterie::detail {

enum class Side : std::uint8_t { dialler, acceptor };

/// An ordered byte stream. A stream is used on the executor that it was made with, and never calls back from inside a
/// call.
class Stream {
 public:
  class Observer {
   public:
    /// Zero bytes and no error is the end of the stream.
    virtual void on_read(std::size_t bytes, std::error_code error) = 0;
    virtual void on_writable() = 0;
    /// See `read_in_place`. The bytes are valid during the call, and the peer could change them meanwhile.
    virtual void on_bytes(std::span<const std::byte> /*bytes*/) {}

   protected:
    ~Observer() = default;
  };

  virtual ~Stream() = default;

  /// Reads at least a byte into `first`, and on into `second`. One read at a time; the observer keeps both buffers
  /// alive.
  virtual void read(std::span<std::byte> first, std::span<std::byte> second, std::shared_ptr<Observer> observer) = 0;
  /// Reads what has arrived, which may be nothing, while no `read` is pending. It is for memory that may be gone before
  /// a `read` would end. A stream need not support it, and leaves errors and its end for `read` to report.
  virtual std::size_t read_now(std::span<std::byte> /*first*/, std::span<std::byte> /*second*/) { return 0; }
  /// In place of all further reads, shows the observer the bytes where they arrive, and then reports the end of the
  /// stream as `read` does. Returns false if the stream cannot do that.
  virtual bool read_in_place(const std::shared_ptr<Observer>& /*observer*/) { return false; }
  /// After `read_in_place`, and outside `on_bytes`: the bytes that the observer would be shown next, if any have come.
  virtual std::span<const std::byte> peek() noexcept { return {}; }
  /// Drops the first of those bytes.
  virtual void skip(std::size_t /*bytes*/) noexcept {}
  /// Writes what fits without waiting, which may be nothing.
  virtual std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                            std::error_code& error) = 0;
  /// After a write that fell short, tells the observer when to try again.
  virtual void await_writable(std::shared_ptr<Observer> observer) = 0;
  /// Half-closes the stream: the peer reads what was written, and then the end of the stream.
  virtual void end_writing() = 0;
  /// Closes the stream. A pending read ends with an error.
  virtual void close() = 0;
  /// The peer's address, for logs.
  virtual std::string peer() const = 0;

  /// This end's port, and the other's as it is seen here. Zero for a stream that is no TCP connection.
  virtual std::pair<std::uint16_t, std::uint16_t> ports() const { return {}; }

  /// This end's IP address, or empty.
  virtual std::string own_host() const { return {}; }
  /// Whether the peer's host has acknowledged all that was written, so that a close can no longer lose any of it.
  virtual bool delivered() const { return true; }
  /// Whether the peer's host has acknowledged nothing for minutes, although it was asked again and again.
  virtual bool host_is_gone() const { return false; }

  virtual bool encrypts() const noexcept { return false; }

  // Only a stream in shared memory overrides the functions below.
  virtual bool shares_memory() const noexcept { return false; }
  /// Sends a descriptor, which the peer can take once it has read whatever is written next. Returns false if the
  /// descriptor cannot be sent now.
  virtual bool send_descriptor(int /*descriptor*/) { return false; }
  /// The next descriptor that the peer sent, for the caller to close; negative if it did not arrive.
  virtual int take_descriptor() { return -1; }
};

class Listener {
 public:
  virtual ~Listener() = default;

  /// The listening address, with the port that was really bound.
  virtual Address address() const = 0;
  /// Throws when an accept fails, after which the next may succeed: `resource_exhausted` for want of a descriptor, and
  /// otherwise `unavailable`.
  virtual Async<std::unique_ptr<Stream>> accept() = 0;
  /// Answers the connections that wait with `bytes`, and closes them. It needs no free descriptor.
  virtual void turn_away(std::span<const std::byte> /*bytes*/) {}
  /// Frees the port at once.
  virtual void close() = 0;
};

/// How everything on one loop reaches other tasks: TCP, unless a test has installed its own.
class Network {
 public:
  virtual ~Network() = default;

  static std::shared_ptr<Network> of(const asio::any_io_executor& executor);
  static void install(asio::execution_context& context, std::shared_ptr<Network> network);

  /// Throws `unavailable` with the cause, or `resource_exhausted` if this process has no descriptor left.
  virtual Async<std::unique_ptr<Stream>> dial(Address address) = 0;
  /// Unless `beyond_loopback`, an address that other machines could reach is refused with `permission_denied`.
  virtual Async<std::unique_ptr<Listener>> listen(Address address, bool beyond_loopback) = 0;
  /// An id that tells this machine from others.
  virtual std::string host() = 0;
  /// An id that two processes share if they are on one machine and in one network namespace.
  virtual std::uint64_t locality() { return std::hash<std::string>()(host()); }
};

std::shared_ptr<Network> tcp_network();

}  // namespace coterie::detail
