// `coterie` and a program made by `worker_main`, as real processes.

#include <coterie/base/version.hpp>
#include <coterie/tensor/npy.hpp>

#include "command/shell.hpp"

#include <csignal>
#include <string>
#include <vector>

using co::Tensor;

TEST_CASE("help and the version go to standard output", "[command]") {
  const Shell shell;
  const std::vector<std::pair<std::string, std::string>> cases{
      {"coterie --help", "worker"},
      {"coterie worker --help", "--max-memory"},
      {"coterie run --help", "--attr"},
      {"custom --help", "--listen"},
      {"coterie --version", "coterie " + std::string(co::version()) + "\n"},
      {"custom --version", std::string(co::version())}};
  for (const auto& [line, part] : cases) {
    const Outcome outcome = shell.run(line);
    CAPTURE(line, outcome.output, outcome.errors);
    CHECK(outcome.code == 0);
    CHECK(has(outcome.output, part));
  }
}

TEST_CASE("a bad command line gives one line and exit code 2", "[command]") {
  const Shell shell;
  shell.check_fails("coterie", 2, "worker or run");
  shell.check_fails("coterie wroker", 2, "'wroker'");
  shell.check_fails("coterie worker --listen 127.0.0.1", 2, "no port");
  shell.check_fails("coterie worker --threads -1", 2, "--threads");
  shell.check_fails("coterie worker --max-memory lots", 2, "512M");
  shell.check_fails("coterie worker --log-level loud", 2, "warning");
  shell.check_fails("custom --secret=sesame", 2, "custom_worker: '--secret' is not expected");
  shell.check_fails("coterie run --on /task:0 Neg", 2, "--cluster");
  shell.check_fails("coterie run --cluster c.json --on /task:x Neg", 2, "position 6");
  shell.check_fails("coterie run --cluster c.json --on /task:0 Neg --attr k=1 --attr k=2", 2, "twice");
  shell.check_fails("coterie run --cluster c.json --on /task:0 Neg '[a,b]'", 2, "brackets");
}

TEST_CASE("a signal stops a worker cleanly, and its port is free at once", "[command][listen]") {
  const Shell shell;
  Worker first(shell, "coterie worker");
  CHECK(first.address.starts_with("127.0.0.1:"));
  shell.check_succeeds(first.run("Neg m.npy -o out.npy"));
  shell.check_fails("coterie worker --listen " + first.address, 1, first.address.substr(first.address.find(':') + 1));
  CHECK(first.stop(SIGTERM) == 0);
  CHECK(has(shell.read("worker.log"), "info: stopping on SIGTERM"));

  Worker second(shell, "coterie worker --log-level error --listen " + first.address);
  CHECK(second.address == first.address);
  CHECK(second.stop(SIGINT) == 0);
  CHECK(shell.read("worker.log").empty());
}

TEST_CASE("a worker reports where it listens, and what it advertises", "[command][address]") {
  const Shell shell;
  const Worker worker(shell, "coterie worker --advertise localhost:0");
  CHECK(worker.address.starts_with("127.0.0.1:"));
  CHECK(worker.process.read_line() == "advertised as localhost" + worker.address.substr(worker.address.find(':')));
  shell.check_succeeds(worker.run("Neg m.npy -o out.npy"));
}

TEST_CASE("a worker stops even while a kernel never ends", "[command][close]") {
  const Shell shell;
  Worker worker(shell, "custom");
  Process client(shell.command(worker.run("Hang 2>errors")));
  CHECK(worker.process.read_line() == "hanging");
  CHECK(worker.stop() == 0);
  CHECK(client.wait() == 1);
  CHECK(has(shell.read("errors"), "/job:worker/replica:0/task:0"));
}

TEST_CASE("a worker serves though nobody reads its output", "[command]") {
  const Shell shell;
  Worker probe(shell, "coterie worker");
  REQUIRE(probe.stop() == 0);

  // The second leaves both streams on a pipe whose only reader has closed.
  const std::string streams = GENERATE("exec <&- >&- 2>&-; ", "mkfifo pipe; exec 3<>pipe >pipe 2>pipe 3<&-; ");
  Process worker(shell.command(streams + "coterie worker --log-level debug --listen " + probe.address));
  shell.check_succeeds(probe.run("Neg m.npy -o out.npy"));
  worker.signal(SIGTERM);
  CHECK(worker.wait() == 0);
}

TEST_CASE("run takes inputs and attributes, and writes every output", "[command][ops]") {
  const Shell shell;
  const Worker worker(shell, "coterie worker --cpu-devices 2 --threads 1");

  shell.check_succeeds(worker.run("MatMul m.npy m.npy -o out.npy"));
  CHECK(shell.load("out.npy") == Tensor::of<float>({2, 2}, {7, 10, 15, 22}));
  shell.check_succeeds(worker.run("-o out.npy --attr transpose_b=true MatMul m.npy m.npy"));
  CHECK(shell.load("out.npy") == Tensor::of<float>({2, 2}, {5, 11, 11, 25}));
  shell.check_succeeds(worker.run("Fill --attr 'shape=[1,2]' --attr value=0.5 --attr dtype=float64 -o out.npy"));
  CHECK(shell.load("out.npy") == Tensor::of<double>({1, 2}, {0.5, 0.5}));

  shell.check_succeeds(worker.run("TopK m.npy --attr k=1 -o best.npy -o where.npy"));
  CHECK(shell.load("best.npy") == Tensor::of<float>({2, 1}, {2, 4}));
  shell.check_succeeds(worker.run("TopK m.npy --attr k=1 -o best2.npy where2.npy"));
  CHECK(shell.load("where2.npy") == shell.load("where.npy"));

  shell.write("cluster.json", "\xef\xbb\xbf{\"ps\": {\"3\": \"" + worker.address + "\"}}\r\n");
  shell.check_succeeds("coterie run --cluster cluster.json --on /cpu:1 Neg m.npy -o m.npy");
  CHECK(shell.load("m.npy") == Tensor::of<float>({2, 2}, {-1, -2, -3, -4}));
}

TEST_CASE("a run that fails says why in one line, and writes nothing", "[command][errors][budget]") {
  const Shell shell;
  const Worker worker(shell, "coterie worker --max-memory 1M");
  co::save_npy(shell.path("three.npy"), Tensor::of<float>({3}, {1, 2, 3}));
  shell.write("short.npy", shell.read("m.npy").substr(0, 130));

  shell.check_fails(worker.run("MatMull m.npy m.npy -o out.npy"), 1, "MatMul'");
  shell.check_fails(worker.run("Add m.npy -o out.npy"), 1, "input");
  shell.check_fails(worker.run("Add m.npy three.npy -o out.npy"), 1, "[3]");
  shell.check_fails(worker.run("TopK m.npy --attr k=1 -o out.npy"), 1, "2 outputs");
  shell.check_fails(worker.run("TopK m.npy --attr k=1 -o out.npy -o ./out.npy"), 1, "twice");
  shell.check_fails(worker.run("Neg m.npy"), 1, "1 output");
  shell.check_fails(worker.run("Neg none.npy -o out.npy"), 1, "none.npy");
  shell.check_fails(worker.run("Neg short.npy -o out.npy"), 1, "truncated");
  shell.check_fails(worker.run("Neg m.npy -o none/out.npy"), 1, "no such folder");
  shell.check_fails(worker.run("Cast m.npy --attr dtype=bf16 -o out.npy"), 1, "bf16");
  shell.check_fails(worker.run("Fill --attr shape=1024,1024 --attr value=1.5 -o out.npy"), 1, "max_memory");
  shell.check_fails("coterie run --cluster worker=" + worker.address + " --on /task:1 Neg", 1, "matches no task");
  shell.check_fails("coterie run --cluster worker=" + worker.address + " --on /cpu:1 Neg", 1, "CPU:1");
  shell.check_fails("coterie run --cluster none.json --on /task:0 Neg", 1, "none.json");
  CHECK(shell.names() == std::vector<std::string>{"errors", "m.npy", "output", "short.npy", "three.npy", "worker.log"});

  shell.check_succeeds(worker.run("Neg m.npy -o out.npy"));
}

TEST_CASE("run needs only the task that it runs on", "[command][connect]") {
  const Shell shell;
  const Worker alive(shell, "coterie worker");
  const Worker frozen(shell, "coterie worker");
  frozen.process.freeze();

  const std::string run =
      "coterie run --cluster worker=" + alive.address + "," + frozen.address + " Neg m.npy -o o.npy";
  shell.check_succeeds(run + " --on /task:0");
  shell.check_fails(run + " --on /task:1 --connect-timeout 200ms", 1, frozen.address);
  shell.check_fails(run + " --on /job:worker", 1, "ambiguous");
}

TEST_CASE("worker_main serves a program's own ops, and only those", "[command][limits]") {
  const Shell shell;
  Worker worker(shell, GENERATE("custom --listen 127.0.0.1:0", "custom worker"));
  shell.check_succeeds(worker.run("Twice m.npy -o out.npy"));
  CHECK(shell.load("out.npy") == Tensor::of<float>({2, 2}, {2, 4, 6, 8}));
  shell.check_fails(worker.run("Neg m.npy -o out.npy"), 1, "Neg");

  shell.check_succeeds(worker.run("Check --attr ok=true"));
  shell.check_fails(worker.run("Check --attr ok=false"), 1, R"(two\x0alines \x1b[31min red)");
  CHECK(worker.stop() == 0);
}

TEST_CASE("the secret comes from a file or the environment, and must match", "[command][auth]") {
  const Shell shell;
  shell.write("key", "open-sesame\n");
  Worker worker(shell, "coterie worker --secret-file key --log-level debug");
  const std::string run = worker.run("Neg m.npy -o out.npy");

  shell.check_succeeds("export COTERIE_SECRET=open-sesame; " + run);
  shell.check_succeeds("export COTERIE_SECRET=wrong; " + run + " --secret-file key");
  shell.check_fails("export COTERIE_SECRET=wrong; " + run, 1, "secret");
  shell.check_fails(run, 1, "secret");
  shell.check_fails("export COTERIE_SECRET=; coterie worker", 1, "COTERIE_SECRET: the secret is empty");
  CHECK(worker.stop() == 0);
  CHECK_FALSE(has(shell.read("worker.log"), "sesame"));
}

TEST_CASE("a worker with no secret refuses to listen beyond loopback", "[command][auth]") {
  Shell().check_fails("coterie worker --listen 0.0.0.0:0", 1, "insecure");
}
