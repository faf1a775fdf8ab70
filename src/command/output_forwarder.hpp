#pragma once

#include <poll.h>

#include <cstddef>
#include <deque>
#include <list>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"

namespace coterie::detail {

/// Copies whole lines from pipes to this process's own streams, each after its pipe's prefix. It never waits, so that
/// a reader who stalls holds up only the writers, and not the loop that watches them.
class OutputForwarder {
 public:
  /// Returns the writing end of a new pipe, whose lines go to `stream`.
  File open(int stream, std::string prefix);
  /// Queues a line of the launcher's own for standard error, behind what the pipes hold now.
  void print(std::string_view line);

  /// What to poll for. `handle_events` takes the answers, and no other call may come between the two.
  std::vector<pollfd> poll_fds() const;
  void handle_events(std::span<const pollfd> polled);

  /// Queues what the pipes still hold, and closes them.
  void close();
  bool has_queued() const noexcept { return !queue_.empty(); }
  /// Whether output was lost for another reason than that its reader had left.
  bool failed() const noexcept { return failed_; }

 private:
  struct Source {
    File pipe;
    int stream;
    std::string prefix;
    std::string unfinished{};
    bool ended = false;
  };
  struct Piece {
    int stream;
    std::string text;
  };

  std::size_t read_from(Source& source);
  void drain();
  void finish_line(Source& source);
  void enqueue(int stream, std::string_view line);
  void write_one();

  std::list<Source> sources_;
  std::deque<Piece> queue_;  // one for both streams, which may be the same file
  std::size_t queued_bytes_ = 0;
  std::set<int> broken_;
  bool failed_ = false;
};

}  // namespace coterie::detail
