#include "command/output_forwarder.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <sstream>
#include <utility>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t longest_line = std::size_t{1} << 20U;
constexpr std::size_t most_queued = std::size_t{1} << 20U;

}  // namespace

File OutputForwarder::open(int stream, std::string prefix) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw file_error("make a pipe");
  File reading(ends[0]);
  File writing(ends[1]);
  fcntl(reading.descriptor(), F_SETFL, O_NONBLOCK);
  sources_.push_back({std::move(reading), stream, std::move(prefix)});
  return writing;
}

void OutputForwarder::print(std::string_view line) {
  drain();
  enqueue(STDERR_FILENO, "coterie launch: " + plain_text(line) + '\n');
}

std::vector<pollfd> OutputForwarder::poll_fds() const {
  std::vector<pollfd> wanted{{queue_.empty() ? -1 : queue_.front().stream, POLLOUT, 0}};
  if (queued_bytes_ >= most_queued) return wanted;
  for (const Source& source : sources_) wanted.push_back({source.pipe.descriptor(), POLLIN, 0});
  return wanted;
}

void OutputForwarder::handle_events(std::span<const pollfd> polled) {
  auto source = sources_.begin();
  for (const pollfd& entry : polled.subspan(1)) {
    if (entry.revents != 0) read_from(*source);
    ++source;
  }
  if (polled.front().revents != 0) write_one();
  // Closing the pipes of a broken stream gives their writers the SIGPIPE that they would get without a launcher.
  sources_.remove_if([&](const Source& each) { return each.ended || broken_.contains(each.stream); });
}

void OutputForwarder::close() {
  drain();
  for (Source& source : sources_) finish_line(source);
  sources_.clear();
}

std::size_t OutputForwarder::read_from(Source& source) {
  std::array<char, 16384> buffer;
  const ssize_t count = read(source.pipe.descriptor(), buffer.data(), buffer.size());
  if (count <= 0) {
    source.ended = count == 0 || (errno != EAGAIN && errno != EINTR);
    if (source.ended) finish_line(source);
    return 0;
  }
  for (std::string_view text(buffer.data(), static_cast<std::size_t>(count)); !text.empty();) {
    const std::size_t end = text.find('\n');
    source.unfinished += text.substr(0, end);
    if (end == std::string_view::npos) break;
    enqueue_line(source);
    text.remove_prefix(end + 1);
  }
  show_redrawn_line(source);
  if (source.unfinished.size() >= longest_line) finish_line(source);
  return static_cast<std::size_t>(count);
}

void OutputForwarder::drain() {
  for (Source& source : sources_) {
    // Read the bytes that are in the pipe now, and once more to detect its end. A writer that goes on writing cannot
    // keep this loop running.
    int held = 0;
    ioctl(source.pipe.descriptor(), FIONREAD, &held);
    for (std::size_t done = 0, count = 1; count != 0 && std::cmp_less_equal(done, held); done += count) {
      count = read_from(source);
    }
  }
}

/// A progress bar draws its line again and again, with a carriage return before or after each state. Each state goes on
/// at once, with its prefix, and leaves the cursor at its start. A carriage return at the end may yet be CRLF's.
void OutputForwarder::show_redrawn_line(Source& source) {
  const std::size_t turn = source.unfinished.find('\r');
  source.redrawing = source.redrawing || source.unfinished.find_first_not_of('\r', turn) != std::string::npos;
  if (source.redrawing) enqueue(source.stream, take_states(source));
}

std::string OutputForwarder::take_states(Source& source) {
  std::string states;
  std::istringstream text(std::exchange(source.unfinished, {}));
  for (std::string state; std::getline(text, state, '\r');) {
    if (!state.empty()) states += source.prefix + state + '\r';
  }
  return states;
}

void OutputForwarder::finish_line(Source& source) {
  if (!source.unfinished.empty() || source.redrawing) enqueue_line(source);
}

void OutputForwarder::enqueue_line(Source& source) {
  const bool redrawn = std::exchange(source.redrawing, false);
  enqueue(source.stream, (redrawn ? take_states(source) : source.prefix + std::exchange(source.unfinished, {})) + '\n');
}

void OutputForwarder::enqueue(int stream, std::string_view line) {
  if (broken_.contains(stream)) return;
  queued_bytes_ += line.size();
  // A pipe that polls as writable takes PIPE_BUF bytes without waiting, and in one piece.
  if (!queue_.empty() && queue_.back().stream == stream && queue_.back().text.size() + line.size() <= PIPE_BUF) {
    queue_.back().text += line;
    return;
  }
  for (std::size_t at = 0; at < line.size(); at += PIPE_BUF) {
    queue_.push_back({stream, std::string(line.substr(at, PIPE_BUF))});
  }
}

void OutputForwarder::write_one() {
  const int stream = queue_.front().stream;
  std::string& text = queue_.front().text;
  const ssize_t count = write(stream, text.data(), text.size());
  if (count >= 0) {
    queued_bytes_ -= static_cast<std::size_t>(count);
    text.erase(0, static_cast<std::size_t>(count));
    if (text.empty()) queue_.pop_front();
    return;
  }
  const int cause = errno;
  if (cause == EAGAIN || cause == EINTR) return;
  broken_.insert(stream);
  for (const Piece& piece : queue_) queued_bytes_ -= piece.stream == stream ? piece.text.size() : 0;
  std::erase_if(queue_, [&](const Piece& piece) { return piece.stream == stream; });
  if (cause == EPIPE) return;
  failed_ = true;
  print(file_error("write the ranks' output", cause).what());
}

}  // namespace coterie::detail
