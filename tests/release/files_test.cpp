// Files that release 0.2.0 saved still open, by the public API.

#include <coterie/coterie.hpp>

#include "release/saved_tensors.hpp"
#include "support/catch.hpp"

TEST_CASE("load_npy reads a file of release 0.2.0", "[release][npy]") {
  CHECK(co::load_npy(RELEASED_FILES "/matrix.npy") == released::matrix());
}

TEST_CASE("Load reads every tensor in the files of release 0.2.0", "[release][npy][safetensors]") {
  co::ContextOptions options;
  co::add_file_ops(options.ops, RELEASED_FILES);
  co::Runtime runtime;
  co::Context ctx = runtime.wait(co::Context::connect({}, options));
  const auto load = [&](const auto&... attributes) {
    const co::Handle loaded = ctx.local().run("Load", attributes...);
    return runtime.wait(loaded.fetch());
  };

  CHECK(load(co::attr("path", "matrix.npy")) == released::matrix());
  for (const auto& [name, expected] : released::named_tensors()) {
    INFO(name);
    CHECK(load(co::attr("path", "tensors.safetensors"), co::attr("name", name)) == expected);
  }
  runtime.wait(ctx.close());
}
