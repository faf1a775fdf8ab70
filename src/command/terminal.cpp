#include "command/terminal.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <ctime>
#include <memory>
#include <mutex>

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "base/text.hpp"
#include "command/values.hpp"

namespace coterie::detail {

int write_text(int descriptor, std::string_view text) noexcept {
  while (!text.empty()) {
    const ssize_t count = ::write(descriptor, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd room{descriptor, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

void print_line(int descriptor, std::string_view text) { write_text(descriptor, plain_text(text) + '\n'); }

std::string timestamp() {
  using namespace std::chrono;
  const auto millis = duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(static_cast<std::time_t>(millis / 1000)), millis % 1000);
}

std::string log_line(LogFormat format, LogLevel level, std::string_view text) {
  constexpr std::size_t longest = 4096;
  const std::string message = std::string(text.substr(0, longest)) + (text.size() > longest ? "..." : "");
  if (format == LogFormat::text) {
    return fmt::format("{} {}: {}\n", timestamp(), to_string(level), plain_text(message));
  }
  return fmt::format("{{\"time\":\"{}\",\"level\":\"{}\",\"message\":{}}}\n", timestamp(), to_string(level),
                     json_string(message));
}

LogSink log_to_stderr(LogLevel least) {
  return [least, mutex = std::make_shared<std::mutex>()](LogLevel level, std::string_view text) {
    if (level < least) return;
    const std::lock_guard lock(*mutex);
    write_text(STDERR_FILENO, log_line(LogFormat::text, level, text));
  };
}

void fill_closed_streams() noexcept {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // `open` gives the lowest free number, which is `stream`.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

BlockedSignals::BlockedSignals() noexcept {
  sigset_t every{};
  sigfillset(&every);
  pthread_sigmask(SIG_BLOCK, &every, &before_);
}

BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

}  // namespace coterie::detail
