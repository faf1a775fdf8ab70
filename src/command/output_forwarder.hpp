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

/// Copies whole lines from pipes to this process's own streams, each after its pipe's prefix. The forwarder never
/// blocks, so a stalled reader holds up only the ranks that write, and not the supervisor's loop.
class OutputForwarder {
 public:
  /// Returns the writing end of a new pipe, whose lines go to `stream`.
  File open(int stream, std::string prefix);
  /// Queues a line of the launcher's own for standard error, behind what the pipes hold now.
  void print(std::string_view line);

  /// The descriptors to poll. Pass the polled entries to `handle_events`, with no other call in between.
  std::vector<pollfd> poll_fds() const;
  void handle_events(std::span<const pollfd> polled);

  /// Queues what the pipes still hold, and closes them.
  void close();
  bool has_queued() const noexcept { return !queue_.empty(); }
  /// Whether output was lost for any reason other than its reader closing the pipe.
  bool failed() const noexcept { return failed_; }

 private:
  struct Source {
    File pipe;
    int stream;
    std::string prefix;
    std::string unfinished{};
    /// Whether some states of the present line have been passed on.
    bool redrawing = false;
    bool ended = false;
  };
  struct Piece {
    int stream;
    std::string text;
  };

  std::size_t read_from(Source& source);
  void drain();
  void show_redrawn_line(Source& source);
  static std::string take_states(Source& source);
  void finish_line(Source& source);
  void enqueue_line(Source& source);
  void enqueue(int stream, std::string_view line);
  void write_one();

  std::list<Source> sources_;
  std::deque<Piece> queue_;  // one queue for both streams, which may be the same file
  std::size_t queued_bytes_ = 0;
  std::set<int> broken_;
  bool failed_ = false;
};

}  // namespace coterie::detail
