// Saving and restoring a context's variables.

#include <filesystem>
#include <map>

#include "model/tensors.hpp"

namespace {

std::size_t shards_in(const std::string& folder) {
  const std::filesystem::directory_iterator files(folder);
  return static_cast<std::size_t>(std::count_if(
      begin(files), end(files), [](const auto& file) { return file.path().extension() == ".safetensors"; }));
}

co::Async<Tensor> await_mail(co::Call& call) {
  const co::Message message = co_await call.mailbox("box").recv();
  co_return message.tensor;
}

/// Gives each worker its columns of `table` and a copy of `bias`, and the last one `steps`.
std::vector<co::Variable> lay_out(const co::Context& ctx, const Tensor& table, const Tensor& bias, int steps) {
  const std::vector<co::Device> devices = ctx.devices();
  const std::vector<Handle> parts = co::ops::split(ctx.local().put(table), std::ssize(devices), 1);
  for (std::size_t i = 0; i < devices.size(); ++i) {
    devices[i].variable("table, in parts", parts[i]);
    devices[i].variable("bias", bias, co::Lifetime::server);
  }
  devices.back().variable("steps", number(steps));
  ctx.local().variable("own", number(-steps));
  return ctx.variables();
}

}  // namespace

TEST_CASE("a checkpoint restores onto any number of workers") {
  const Scratch scratch;
  const int before = GENERATE(1, 3), after = GENERATE(1, 2, 3, 6);
  {
    const Cluster cluster(before, {}, {.ops = ops_with_files(scratch)});
    const std::vector<co::Variable> variables = lay_out(cluster.ctx, counting({2, 5}), floats({1, 2}), 7);
    co::Async<> saving = cluster.ctx.save("run/latest");
    for (const co::Variable& variable : variables) variable.assign(variable.read() * 0);  // too late for the save
    cluster.wait(std::move(saving));
    CHECK(shards_in(scratch.path("run/latest")) == static_cast<std::size_t>(before));
  }
  const Cluster cluster(after, {}, {.ops = ops_with_files(scratch)});
  const std::vector<co::Variable> variables = lay_out(cluster.ctx, counting({2, 5}, 100), floats({0, 0}), 0);
  cluster.wait(cluster.ctx.restore("run/latest"));
  const std::map<std::string, Tensor> wholes{{"bias", floats({1, 2})}, {"steps", number(7)}, {"own", number(-7)}};
  std::vector<Handle> parts;
  for (const co::Variable& variable : variables) {
    if (wholes.contains(variable.name())) {
      CHECK(cluster.fetch(variable.read()) == wholes.at(variable.name()));
    } else {
      parts.push_back(variable.read());
    }
  }
  CHECK(cluster.fetch(co::ops::concat(parts, 1)) == counting({2, 5}));
}

TEST_CASE("a restore that does not fit changes nothing") {
  const Scratch scratch;
  const Cluster cluster(3, {}, {.ops = ops_with_files(scratch)});
  const co::Variable a = cluster.worker(0).variable("a", ints({1, 2}));
  for (int i = 0; i < 2; ++i) cluster.worker(i).variable("own", ints({i, i, i}));
  cluster.worker(0).variable("b", counting({2, 3}));
  cluster.wait(cluster.ctx.save("saved"));
  a.assign(ints({3, 4}));

  const auto refusal = [&](const char* name, const Tensor& initial) {
    return cluster.error_of(cluster.ctx.restore("saved", {a, cluster.worker(2).variable(name, initial)}));
  };
  check_error(refusal("c", number(0)), Code::not_found, "no variable 'c'");
  check_error(refusal("b", counting({3, 2})), Code::invalid_argument, "'b' has shape [3,2]", "[2,3]");
  cluster.worker(2).drop_resource("b", co::Lifetime::context);
  check_error(refusal("b", Tensor::zeros(DType::f32, {2, 3})), Code::invalid_argument, "holds f32", "as i32");
  check_error(refusal("own", ints({0, 0, 0})), Code::invalid_argument, "'own[0/2]' and 'own[1/2]' differ");
  check_error(cluster.error_of(cluster.ctx.restore("none")), Code::not_found, "none");
  CHECK(cluster.fetch(a.read()) == ints({3, 4}));
  cluster.wait(cluster.ctx.sync());
}

TEST_CASE("a save replaces only a checkpoint, and only with a whole one") {
  const Scratch scratch, elsewhere;
  Cluster cluster(1, {}, {.ops = ops_with_files(scratch)});
  check_error(error_of([&] { std::ignore = cluster.ctx.save("saved"); }), Code::failed_precondition, "no variables");
  const co::Variable a = cluster.worker(0).variable("a", number(1));
  for (int save = 0; save < 3; ++save) cluster.wait(cluster.ctx.save("saved"));
  CHECK(shards_in(scratch.path("saved")) == 1);
  a.assign(number(2));

  cluster.wait(cluster.ctx.add("worker", 1, cluster.add_server({.ops = ops_with_files(elsewhere)}).address()));
  cluster.worker(1).variable("b", number(1));
  check_error(cluster.error_of(cluster.ctx.save("saved")), Code::failed_precondition, "do not share");
  cluster.wait(cluster.ctx.remove(task(1)));
  check_error(error_of([&] { std::ignore = cluster.ctx.save("saved"); }), Code::failed_precondition,
              "'b' went with its task");
  cluster.wait(cluster.ctx.restore("saved"));
  a.assign(number(2));
  check_error(error_of([&] { std::ignore = cluster.ctx.save("saved", {a, a}); }), Code::invalid_argument,
              "given twice");
  check_error(cluster.error_of(cluster.ctx.save("saved.safetensors")), Code::invalid_argument, "is a folder");
  cluster.wait(cluster.ctx.add("worker", 2, cluster.add_server().address()));
  cluster.worker(2).variable("c", number(1));
  check_error(error_of([&] { std::ignore = cluster.ctx.save("saved"); }), Code::permission_denied, "--data-dir",
              task(2));
  cluster.worker(2).drop_resource("c", co::Lifetime::context);
  check_error(cluster.error_of(cluster.ctx.save("saved", {a, cluster.worker(0).variable("none")})), Code::not_found,
              "'none'");
  cluster.wait(cluster.ctx.restore("saved"));
  CHECK(cluster.fetch(a.read()) == number(1));

  cluster.wait(
      cluster.worker(0).run("Save", number(5), attr("path", "model/model.safetensors"), attr("names", "a")).ready());
  check_error(cluster.error_of(cluster.ctx.save("model")), Code::already_exists, "no checkpoint");
  CHECK(shards_in(scratch.path("model")) == 1);
  cluster.wait(cluster.ctx.restore("model"));
  CHECK(cluster.fetch(a.read()) == number(5));
}

TEST_CASE("of two saves under way, the later one stays") {
  const Scratch scratch;
  co::Registry ops = ops_with_files(scratch);
  ops.add("Await", await_mail);
  const Cluster cluster(2, {}, {.ops = ops});
  const co::Variable slow = cluster.worker(0).variable("x", number(0)),
                     other = cluster.worker(1).variable("x", number(5));
  SECTION("in two contexts") {
    const co::Context second = cluster.wait(co::Context::connect(cluster.spec));
    second.device(task(0)).variable("x", second.device(task(0)).run("Await"));
    Pending<> earlier = cluster.start(second.save("saved"));
    slow.assign(number(7));
    cluster.wait(cluster.ctx.save("saved"));
    cluster.wait(cluster.worker(0).post("box", number(1)));
    check_error(earlier.error(), Code::failed_precondition, "overtaken");
  }
  SECTION("in one context") {
    slow.assign(ramp(8U << 20U));
    Pending<> earlier = cluster.start(cluster.ctx.save("saved"));
    slow.assign(number(7));
    cluster.wait(cluster.ctx.save("saved"));
    earlier.get();
  }
  cluster.wait(cluster.ctx.restore("saved", {other, slow}));
  CHECK(cluster.fetch(slow.read()) == number(7));

  for (const co::StoredTensor& tensor : co::inspect(scratch.path("saved"))) std::filesystem::remove(tensor.file);
  check_error(cluster.error_of(cluster.ctx.restore("saved")), Code::data_loss, "incomplete");
}

TEST_CASE("a kill at any moment leaves the last whole checkpoint") {
  const Scratch scratch;
  int acknowledged = 0, issued = 0;
  for (int round = 0; round < 24; ++round) {
    co::LocalWorkers workers(2, {.program = {COTERIE_PROGRAM}, .flags = {"--data-dir", scratch.path("")}});
    Cluster cluster;
    cluster.spec = workers.cluster();
    cluster.connect({.log = nullptr});
    for (const co::Device& device : cluster.ctx.devices()) device.variable("x", Tensor::zeros(DType::i32, {1 << 16}));
    const std::vector<co::Variable> variables = cluster.ctx.variables();
    if (round != 0) {
      cluster.wait(cluster.ctx.restore("saved"));
      const Tensor found = cluster.fetch(variables[0].read());
      CHECK(found == cluster.fetch(variables[1].read()));
      CHECK((found.values<int>().back() >= acknowledged && found.values<int>().back() <= issued));
    }
    const auto save_next = [&] {
      for (const co::Variable& variable : variables)
        variable.assign(co::ops::fill(variable.device(), {1 << 16}, issued + 1));
      ++issued;
      return cluster.start(cluster.ctx.save("saved"));
    };
    const auto began = std::chrono::steady_clock::now();
    save_next().get();
    acknowledged = issued;
    CHECK(shards_in(scratch.path("saved")) == 2);
    const auto whole_save = std::chrono::steady_clock::now() - began;
    Pending<> saving = save_next();
    std::this_thread::sleep_for(whole_save * round / 20);
    workers.kill(round % 2);
    if (saving.result()) acknowledged = issued;
  }
}
