// `Load` and `Save`, on real workers.

#include <csignal>
#include <filesystem>
#include <string>

#include "command/shell.hpp"

using co::Tensor;
using namespace std::string_literals;
namespace fs = std::filesystem;

TEST_CASE("without --data-dir, the file ops name that flag", "[command][files]") {
  const Shell shell;
  const Worker worker(shell, GENERATE("coterie worker", "custom"));
  shell.check_fails(worker.run("Load --attr path=m.npy -o out.npy"), 1, "--data-dir");
  shell.check_fails(worker.run("Save m.npy --attr path=out.npy"), 1, "--data-dir");
  CHECK_FALSE(fs::exists(shell.path("out.npy")));
  shell.check_fails("coterie worker --data-dir none", 1, "none: cannot open the data directory");
}

TEST_CASE("a worker saves and loads both formats under its data directory", "[command][files]") {
  const Shell shell;
  fs::create_directory(shell.path("data"));
  co::save_npy(shell.path("n.npy"), Tensor::scalar(7));
  const Worker worker(shell, GENERATE("coterie worker"s, "custom"s) + " --data-dir data");

  shell.check_succeeds(worker.run("Save m.npy --attr path=step/1/m.npy"));
  CHECK(shell.read("data/step/1/m.npy") == shell.read("m.npy"));
  shell.check_succeeds(worker.run("Load --attr path=step/1/m.npy -o out.npy"));
  CHECK(shell.load("out.npy") == shell.load("m.npy"));

  shell.check_succeeds(worker.run("Save m.npy n.npy --attr path=all.safetensors --attr 'names=w, steps'"));
  shell.check_succeeds(worker.run("Load --attr path=all.safetensors --attr name=steps -o out.npy"));
  CHECK(shell.load("out.npy") == Tensor::scalar(7));
  shell.check_fails(worker.run("Load --attr path=all.safetensors -o out.npy"), 1, "'steps', 'w'");

  shell.check_succeeds(worker.run("Save m.npy --attr path=all.safetensors --attr names=w"));
  shell.check_succeeds(worker.run("Load --attr path=all.safetensors -o out.npy"));
  CHECK(shell.load("out.npy") == shell.load("m.npy"));
}

TEST_CASE("inspect lists names, dtypes and shapes", "[command][files]") {
  const Shell shell;
  co::save_npy(shell.path("n.npy"), Tensor::scalar(7));
  const Worker worker(shell, "coterie worker --data-dir .");
  shell.check_succeeds(worker.run("Save m.npy n.npy --attr path=model/model.safetensors --attr names=w,steps"));
  CHECK(shell.run("coterie inspect model").output == "steps  i32  []\nw      f32  [2,2]\n");
  const Outcome single = shell.run("coterie inspect n.npy");
  CHECK((single.code == 0 && single.output == "-  i32  []\n"));
  shell.check_fails("coterie inspect none.safetensors", 1, "none.safetensors: cannot open");
  shell.check_fails("coterie inspect worker.log", 1, "a model's folder");
  shell.check_fails("coterie inspect", 2, "FILE");
}

TEST_CASE("a wrong file op says why, and leaves nothing", "[command][files][limits]") {
  const Shell shell;
  fs::create_directory(shell.path("data"));
  const Worker worker(shell, "coterie worker --data-dir data");
  shell.check_fails(worker.run("Load --attr path=../m.npy -o out.npy"), 1, "../m.npy: only files under");
  shell.check_fails(worker.run("Save m.npy --attr path=" + shell.path("out.npy")), 1, "relative");
  shell.check_fails(worker.run("Save m.npy --attr path=a/m.txt"), 1, ".npy or .safetensors");
  shell.check_fails(worker.run("Save m.npy m.npy --attr path=a/m.npy"), 1, "one tensor");
  shell.check_fails(worker.run("Save m.npy --attr path=a/m.npy --attr names=w"), 1, "only for .safetensors");
  shell.check_fails(worker.run("Save m.npy --attr path=a/m.safetensors"), 1, "'names'");
  shell.check_fails(worker.run("Save m.npy --attr path=a/m.safetensors --attr name=w"), 1, "no attribute 'name'");
  shell.check_fails(worker.run("Save m.npy --attr path=a/m.npy -o out.npy"), 1, "0 outputs");
  CHECK(fs::is_empty(shell.path("data")));
  CHECK_FALSE(fs::exists(shell.path("out.npy")));
}

TEST_CASE("a model's folder, as people download it, gives the cause and the remedy", "[command][files]") {
  const Shell shell;
  fs::create_directory(shell.path("data"));
  fs::copy_file(shell.path("m.npy"), shell.path("data/UP.NPY"));
  fs::create_symlink("../blobs/abc", shell.path("data/model.safetensors"));
  for (const char* name : {"data/lfs.npy", "data/lfs.safetensors"})
    std::ofstream(shell.path(name)) << "version 1 of a pointer\noid sha256:0\nsize 123456\n";
  const Worker worker(shell, "coterie worker --data-dir data");
  const auto load = [&](const std::string& path) { return worker.run("Load -o out.npy --attr path=" + path); };
  shell.check_fails(load("lfs.npy"), 1, "git lfs pull");
  shell.check_fails(load("lfs.safetensors"), 1, "git lfs pull");
  std::ofstream(shell.path("data/model.safetensors.index.json")) << "{}";
  shell.check_fails(load("model.safetensors.index.json"), 1, "shard");
  shell.check_fails(load("model.safetensors"), 1, "(to '../blobs/abc'): copy the file in");
  shell.check_succeeds(load("UP.NPY"));
}

TEST_CASE("a load stays within the memory budget", "[command][files][budget]") {
  const Shell shell;
  co::save_npy(shell.path("big.npy"), Tensor::zeros(co::DType::u8, {2'000'000}));
  shell.write("short.npy", shell.read("big.npy").substr(0, 1000));
  const Worker roomy(shell, "coterie worker --data-dir .");
  shell.check_succeeds(roomy.run("Save big.npy m.npy --attr path=both.safetensors --attr names=big,m"));

  const Worker worker(shell, "coterie worker --data-dir . --max-memory 1M");
  shell.check_fails(worker.run("Load --attr path=big.npy -o out.npy"), 1, "max_memory");
  shell.check_fails(worker.run("Load --attr path=short.npy -o out.npy"), 1, "truncated");
  shell.check_fails(worker.run("Load --attr path=both.safetensors --attr name=big -o out.npy"), 1, "max_memory");
  shell.check_succeeds(worker.run("Load --attr path=both.safetensors --attr name=m -o out.npy"));
}

TEST_CASE("a full disk or a kill in the middle of a save leaves the old file whole", "[command][files]") {
  const Shell shell;
  co::save_npy(shell.path("big.npy"), Tensor::zeros(co::DType::u8, {1'000'000}));
  const std::string old = shell.read("m.npy");
  // A write past the limit on file sizes kills the process or, if that signal is ignored, fails.
  const std::string start = "ulimit -c 0; ulimit -f 100; coterie worker --data-dir .";

  const Worker full(shell, "trap '' XFSZ; " + start);
  shell.check_fails(full.run("Save big.npy --attr path=m.npy"), 1, "cannot write");
  CHECK(shell.read("m.npy") == old);
  CHECK(shell.names() == std::vector<std::string>{"big.npy", "errors", "m.npy", "output", "worker.log"});

  Worker killed(shell, start);
  shell.check_fails(killed.run("Save big.npy --attr path=m.npy"), 1, "task:0");
  CHECK(killed.process.wait() == 128 + SIGXFSZ);
  CHECK(shell.read("m.npy") == old);
}
