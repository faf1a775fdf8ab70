#pragma once

#include <coterie/tensor/npy.hpp>

#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/scratch.hpp"

#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

struct Outcome {
  int code = 0;
  std::string output;
  std::string errors;
};

inline bool has(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

/// A folder that holds `m.npy`, and shell commands that run in it. In them `coterie` and `custom` stand for the
/// programs, and the process that was started becomes that program.
class Shell : public Scratch {
 public:
  Shell() { co::save_npy(path("m.npy"), co::Tensor::of<float>({2, 2}, {1, 2, 3, 4})); }

  std::vector<std::string> command(const std::string& line) const {
    const std::string prelude = R"(cd "$1"; unset COTERIE_SECRET; first=$2; second=$3
                                   coterie() { exec "$first" "$@"; }; custom() { exec "$second" "$@"; }; )";
    return {"/bin/sh", "-c", prelude + line, "sh", path(""), COTERIE_PROGRAM, CUSTOM_WORKER};
  }

  Outcome run(const std::string& line) const {
    const int code = Process(command(line + " >output 2>errors")).wait();
    return {code, read("output"), read("errors")};
  }

  void check_succeeds(const std::string& line) const {
    const Outcome outcome = run(line);
    CAPTURE(line, outcome.output, outcome.errors);
    CHECK((outcome.output + outcome.errors).empty());
    REQUIRE(outcome.code == 0);
  }

  void check_fails(const std::string& line, int code, std::string_view cause) const {
    const Outcome outcome = run(line);
    CAPTURE(line, outcome.errors, cause);
    CHECK(outcome.code == code);
    CHECK(outcome.output.empty());
    CHECK(std::ranges::count(outcome.errors, '\n') == 1);
    CHECK(has(outcome.errors, cause));
  }

  co::Tensor load(std::string_view name) const { return co::load_npy(path(name)); }
};

/// A worker that has said where it listens. It logs to `worker.log`.
struct Worker {
  Worker(const Shell& shell, const std::string& line) : process(shell.command(line + " 2>worker.log")) {
    const std::string greeting = process.read_line();
    INFO(greeting << shell.read("worker.log"));
    REQUIRE(greeting.starts_with("listening on "));
    address = greeting.substr(greeting.rfind(' ') + 1);
  }

  std::string run(const std::string& rest) const {
    return "coterie run --cluster worker=" + address + " --on /job:worker/task:0 " + rest;
  }

  int stop(int signal = SIGTERM) {
    process.signal(signal);
    return process.wait();
  }

  Process process;
  std::string address;
};
