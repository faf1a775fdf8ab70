// Continues a text with GPT-2, split over worker processes, and prints each token as it comes. The model is in
// gpt2/model.hpp.

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <thread>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "gpt2/json_file.hpp"
#include "gpt2/model.hpp"
#include "gpt2/tokeniser.hpp"

namespace {

namespace co = coterie;
namespace fs = std::filesystem;
using Tokens = std::vector<std::int64_t>;
using Clock = std::chrono::steady_clock;

struct Options {
  std::string prompt, model, logits, dtype = "f32";
  std::size_t tokens = 64;
  int workers = 2;
};

struct Model {
  gpt2::Config config;
  fs::path data_dir;
  std::int64_t end_of_text = -1;
};

Model read_model(const Options& options) {
  const fs::path folder = fs::canonical(options.model);
  Model model{.config = {.folder = {}, .prefix = {}, .dtype = co::parse_dtype(options.dtype)}, .data_dir = folder};
  gpt2::Config& config = model.config;
  read_json(folder / "config.json", [&](const nlohmann::json& json) {
    const nlohmann::json supported{{"model_type", "gpt2"},
                                   {"activation_function", "gelu_new"},
                                   {"tie_word_embeddings", true},
                                   {"scale_attn_weights", true},
                                   {"scale_attn_by_inverse_layer_idx", false}};
    for (const auto& setting : supported.items()) {
      if (json.value(setting.key(), setting.value()) != setting.value())
        throw std::runtime_error(
            fmt::format("this program runs GPT-2, whose {} is {}", setting.key(), setting.value().dump()));
    }
    config.layers = json.at("n_layer");
    config.heads = json.at("n_head");
    config.width = json.at("n_embd");
    config.vocabulary = json.at("vocab_size");
    config.positions = json.at("n_positions");
    config.epsilon = json.at("layer_norm_epsilon");
    if (json.contains("eos_token_id") && json["eos_token_id"].is_number()) model.end_of_text = json["eos_token_id"];
  });
  if (config.heads % options.workers != 0)
    throw std::invalid_argument(
        fmt::format("{} workers cannot share the model's {} heads evenly", options.workers, config.heads));

  for (const co::StoredTensor& tensor : co::inspect(folder)) {
    if (tensor.name == "transformer.wte.weight") config.prefix = "transformer.";
    // Hugging Face's cache links to files outside the folder, and the workers need both ends of a link.
    const fs::path file = fs::canonical(tensor.file);
    while (*file.lexically_relative(model.data_dir).begin() == "..") model.data_dir = model.data_dir.parent_path();
  }
  config.folder = folder.lexically_relative(model.data_dir);
  return model;
}

co::Async<std::vector<float>> next_logits(co::Function model, Tokens tokens, std::size_t start) {
  Tokens positions(tokens.size());
  std::iota(positions.begin(), positions.end(), start);
  const std::vector<co::Handle> shares =
      model.call_all(co::Tensor::adopt(std::move(tokens)), co::Tensor::adopt(std::move(positions)));
  std::vector<float> logits;
  for (const co::Handle& share : shares) {
    const co::Tensor fetched = co_await share.fetch();
    logits.insert(logits.end(), fetched.values<float>().begin(), fetched.values<float>().end());
  }
  co_return logits;
}

co::Async<> generate(co::ClusterSpec cluster, Options options, Model model, const Tokeniser* tokeniser, Tokens tokens) {
  const co::Context ctx = co_await co::Context::connect(std::move(cluster));
  const co::Function step = gpt2::load(ctx, model.config);
  co_await ctx.sync();

  std::cout << options.prompt << std::flush;
  std::vector<float> all_logits;
  std::vector<Clock::time_point> times{Clock::now()};
  for (std::size_t seen = 0;
       times.size() <= options.tokens && std::cmp_less_equal(seen + tokens.size(), model.config.positions);) {
    const std::vector<float> logits = co_await next_logits(step, tokens, seen);
    seen += tokens.size();
    tokens.assign(1, std::ranges::max_element(logits) - logits.begin());
    times.push_back(Clock::now());
    if (!options.logits.empty()) all_logits.insert(all_logits.end(), logits.begin(), logits.end());
    if (tokens[0] == model.end_of_text) break;
    std::cout << tokeniser->decode(tokens[0]) << std::flush;
  }
  std::cout << '\n' << std::flush;

  const std::size_t count = times.size() - 1;
  std::cerr << fmt::format("{} tokens: the first after {:.0f} ms", count,
                           co::Duration(times[1] - times[0]).count() * 1e3);
  if (count > 1)
    std::cerr << fmt::format(", and then {:.1f} a second",
                             static_cast<double>(count - 1) / co::Duration(times.back() - times[1]).count());
  std::cerr << '\n';
  if (!options.logits.empty())
    co::save_npy(options.logits, co::Tensor::adopt({count, model.config.vocabulary}, std::move(all_logits)));
  co_await ctx.close();
}

void run(const Options& options) {
  const Model model = read_model(options);
  const Tokeniser tokeniser(fs::path(options.model) / "tokenizer.json");
  Tokens prompt = tokeniser.encode(options.prompt);
  if (prompt.empty()) prompt.push_back(model.end_of_text);  // as between the texts that the model has learnt from
  if (std::ssize(prompt) > model.config.positions)
    throw std::invalid_argument(
        fmt::format("the prompt has {} tokens, and the model takes {}", prompt.size(), model.config.positions));

  const int threads = std::max(static_cast<int>(std::thread::hardware_concurrency()) / options.workers, 1);
  const co::LocalWorkers workers(options.workers,
                                 {.flags = {"--data-dir", model.data_dir, "--threads", std::to_string(threads)}});
  co::sync_wait(generate(workers.cluster(), options, model, &tokeniser, std::move(prompt)));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (co::started_as_worker(argc, argv)) return co::worker_main(argc, argv, co::Registry::standard());
    Options options;
    CLI::App app("Continues a text with GPT-2, always by the likeliest token.", "generate");
    app.add_option("--generate", options.prompt, "The text to continue")->required();
    app.add_option("--model", options.model, "The model's folder; ./dev demo also takes a name at Hugging Face")
        ->required()
        ->check(CLI::ExistingDirectory);
    app.add_option("--tokens", options.tokens, "The most tokens to add")
        ->check(CLI::Range(1, 1 << 20))
        ->capture_default_str();
    app.add_option("--workers", options.workers, "How many processes share the model")
        ->check(CLI::Range(1, 64))
        ->capture_default_str();
    app.add_option("--dtype", options.dtype)->check(CLI::IsMember({"f32", "f16", "bf16"}))->capture_default_str();
    app.add_option("--logits", options.logits, "A .npy file for the logits of each token");
    CLI11_PARSE(app, argc, argv);
    run(options);
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  }
}
