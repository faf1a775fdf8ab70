#include "command/terminal.hpp"

#include "base/file.hpp"
#include "base/text.hpp"
#include "command/values.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <ctime>
#include <memory>
#include <mutex>
#include <span>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

/// The length of the printable UTF-8 character that `text` begins with; zero for a control character or a stray byte.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U; };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7f ? 1 : 0;
  if (byte(0) < 0xc2 || byte(0) > 0xf4) return 0;
  // The C1 controls, and overlong spellings, which a lax terminal may decode to a control.
  if (((byte(0) == 0xc2 || byte(0) == 0xe0) && byte(1) < 0xa0) || (byte(0) == 0xf0 && byte(1) < 0x90)) return 0;
  const auto length = static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(text[0])));
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

std::string timestamp() {
  using namespace std::chrono;
  const auto millis = duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
  const std::time_t whole = millis / 1000;
  std::tm utc{};
  gmtime_r(&whole, &utc);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T", &utc);
  return fmt::format("{}.{:03}Z", text.data(), millis % 1000);
}

}  // namespace

std::string escape_controls(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) append_escaped(out, text.front());
    out += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out;
}

void print_line(int descriptor, std::string_view text) {
  const std::string line = escape_controls(text) + '\n';
  try {
    write_fully(descriptor, std::as_bytes(std::span(line)));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is nowhere left to say so.
  }
}

LogSink log_to_stderr(LogLevel least) {
  return [least, mutex = std::make_shared<std::mutex>()](LogLevel level, std::string_view text) {
    if (level < least) return;
    const std::lock_guard lock(*mutex);
    print_line(STDERR_FILENO, fmt::format("{} {}: {}", timestamp(), to_string(level), text));
  };
}

void fill_closed_streams() noexcept {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // `open` gives the lowest free number, which is this one.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace coterie::detail
