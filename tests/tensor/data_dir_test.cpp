#include "tensor/data_dir.hpp"

#include "support/catch.hpp"
#include "support/scratch.hpp"

#include <sys/stat.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

using co::Code;
using namespace std::string_literals;
namespace fs = std::filesystem;

namespace {

/// The data directory `data`, which holds `sub/file`, and beside it `outside/file`.
struct Folders : Scratch {
  Folders() : data(make("data")) {
    make("data/sub");
    make("outside");
    write("data/sub/file", "inside");
    write("outside/file", "outside");
  }

  std::string make(std::string_view name) const {
    fs::create_directory(path(name));
    return path(name);
  }
  void link(const std::string& name, const std::string& target) const { fs::create_symlink(target, path(name)); }

  std::string load(const std::string& name) const {
    std::string text(100, '\0');
    text.resize(co::detail::read_fully(data.open(name).descriptor(), std::as_writable_bytes(std::span(text))));
    return text;
  }
  void save(const std::string& name, const std::string& text) const {
    data.replace(name, [&](int descriptor) { co::detail::write_fully(descriptor, std::as_bytes(std::span(text))); });
  }

  void check_refused(const std::string& name, Code code) const {
    CAPTURE(name);
    check_error(error_of([&] { load(name); }), code);
    check_error(error_of([&] { save(name, "new"); }), code);
  }
  std::ptrdiff_t count(std::string_view folder) const {
    return std::distance(fs::directory_iterator(path(folder)), fs::directory_iterator());
  }

  co::detail::DataDir data;
};

}  // namespace

TEST_CASE("dots and links that stay under the data directory are followed", "[data_dir]") {
  const Folders folders;
  folders.link("data/latest", "sub");
  folders.link("data/sub/alias", "../latest/file");
  for (const char* name : {"sub/file", "./sub//file", "sub/../sub/file", "latest/file", "latest/alias"}) {
    CHECK(folders.load(name) == "inside");
  }
  folders.save("latest/alias", "new");
  CHECK(fs::is_symlink(folders.path("data/sub/alias")));
  CHECK(folders.read("data/sub/file") == "new");

  folders.save("a/b/file", "deep");
  CHECK(folders.read("data/a/b/file") == "deep");
}

TEST_CASE("no path leaves the data directory", "[data_dir][limits]") {
  const Folders folders;
  folders.link("data/up", "..");
  folders.link("data/here", ".");
  folders.link("data/relative", "../outside/file");
  folders.link("data/absolute", folders.path("outside/file"));
  folders.link("data/dangling", "../outside/none");
  for (const char* name :
       {"../outside/file", "../outside/none", "sub/../../outside/file", "../data/sub/file", "up/outside/file",
        "up/new/file", "here/../outside/file", "relative", "absolute", "dangling"}) {
    folders.check_refused(name, Code::permission_denied);
  }
  folders.check_refused(folders.path("outside/file"), Code::permission_denied);
  folders.check_refused(folders.path("data/sub/file"), Code::permission_denied);
  folders.check_refused("new/../../outside/file", Code::not_found);

  CHECK(folders.read("outside/file") == "outside");
  CHECK(folders.count("outside") == 1);
  CHECK(folders.names() == std::vector<std::string>{"data", "outside"});
  CHECK_FALSE(fs::exists(folders.path("data/new")));
}

TEST_CASE("only regular files are read or replaced, and nothing blocks", "[data_dir]") {
  const Folders folders;
  REQUIRE(mkfifo(folders.path("data/pipe").c_str(), 0600) == 0);
  folders.link("data/loop", "loop");
  for (const std::string& name : {"pipe"s, "loop"s, "sub"s, "sub/"s, ""s, "sub/file\0x"s, std::string(5000, 'x')}) {
    folders.check_refused(name, Code::invalid_argument);
  }
  folders.check_refused("sub/file/x", Code::not_found);
  check_error(error_of([&] { folders.load("none"); }), Code::not_found);
  check_error(error_of([&] { co::detail::DataDir(folders.path("none")).open("x"); }), Code::not_found, "none");
}

TEST_CASE("a name that keeps turning into a link is no way out", "[data_dir][limits]") {
  const Folders folders;
  const bool of_folder = GENERATE(true, false);
  const std::string real = folders.path(of_folder ? "data/sub" : "data/sub/file");
  const std::string link = real + ".link";
  fs::create_symlink(folders.path(of_folder ? "outside" : "outside/file"), link);
  {
    const std::jthread swapper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) renameat2(AT_FDCWD, real.c_str(), AT_FDCWD, link.c_str(), RENAME_EXCHANGE);
    });
    int escapes = 0;
    for (int i = 0; i < 5000; ++i) {
      try {
        escapes += folders.load("sub/file") == "inside" ? 0 : 1;
        if (i % 100 == 0) folders.save("sub/file", "inside");
      } catch (const co::Error& error) {
        escapes += error.code() == Code::unknown ? 1 : 0;
      }
    }
    CHECK(escapes == 0);
  }
  CHECK(folders.read("outside/file") == "outside");
  CHECK(folders.count("outside") == 1);
}

TEST_CASE("the old file stays whole until the new one is", "[data_dir]") {
  const Folders folders;
  const auto give_up = [&](int descriptor) {
    co::detail::write_fully(descriptor, std::as_bytes(std::span("half")));
    CHECK(folders.load("sub/file") == "inside");
    throw co::detail::file_error("write the file", ENOSPC);
  };
  check_error(error_of([&] { folders.data.replace("sub/file", give_up); }), Code::resource_exhausted);
  CHECK(folders.load("sub/file") == "inside");
  CHECK(folders.count("data/sub") == 1);
}
