#include "data.hpp"

#include <fmt/format.h>
#include <coterie/tensor/npy.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "idx.hpp"

namespace co = coterie;

namespace {

constexpr const char* installed_data_set = "/usr/share/datasets/fashion-mnist";

[[noreturn]] void refuse(const std::string& path, const std::string& why) {
  throw std::invalid_argument(path + ": " + why);
}

template <class T>
bool all_finite(const co::Tensor& tensor) {
  return tensor.dtype() != co::dtype_of<T> ||
         std::ranges::all_of(tensor.values<T>(), [](T x) { return std::isfinite(static_cast<double>(x)); });
}

co::Tensor as_rows(const co::Tensor& tensor, const std::string& path) {
  if (tensor.shape().rank() < 2 || tensor.size() == 0) {
    refuse(path, "expected one or more rows of numbers, but the shape is " + to_string(tensor.shape()));
  }
  if (!all_finite<co::Float16>(tensor) || !all_finite<float>(tensor) || !all_finite<double>(tensor)) {
    refuse(path, "holds a NaN or an infinity");
  }
  const std::int64_t rows = tensor.shape()[0];
  return tensor.reshaped({rows, tensor.size() / rows});
}

template <class... Integers>
std::vector<std::int64_t> widen(const co::Tensor& tensor) {
  std::vector<std::int64_t> wide;
  const auto take = [&](auto values) { wide.assign(values.begin(), values.end()); };
  ((tensor.dtype() == co::dtype_of<Integers> ? take(tensor.values<Integers>()) : void()), ...);
  return wide;
}

co::Tensor as_labels(const co::Tensor& tensor, const co::Tensor& rows, const std::string& path) {
  const std::int64_t count = rows.shape()[0];
  if (tensor.shape() != co::Shape{count} && tensor.shape() != co::Shape{count, 1}) {
    refuse(path, fmt::format("expected {} labels, one a row, but the shape is {}", count, to_string(tensor.shape())));
  }
  const auto labels = widen<bool, std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
                            std::uint32_t, std::uint64_t>(tensor);
  if (labels.empty()) refuse(path, fmt::format("labels must be integers, not {}", to_string(tensor.dtype())));
  return co::Tensor::of<std::int64_t>({count}, labels);
}

template <class Load>
Data from_files(const Options& files, Load load) {
  Data data;
  data.train = as_rows(load(files.train), files.train);
  data.train_labels = as_labels(load(files.train_labels), data.train, files.train_labels);
  data.test = as_rows(load(files.test), files.test);
  if (data.test.shape()[1] != data.train.shape()[1]) {
    refuse(files.test, fmt::format("its rows have {} values, but the training rows have {}", data.test.shape()[1],
                                   data.train.shape()[1]));
  }
  if (!files.test_labels.empty()) data.test_labels = as_labels(load(files.test_labels), data.test, files.test_labels);
  return data;
}

Data from_data_set(const std::string& directory) {
  Options files;
  files.train = directory + "/train-images-idx3-ubyte.gz";
  files.train_labels = directory + "/train-labels-idx1-ubyte.gz";
  files.test = directory + "/t10k-images-idx3-ubyte.gz";
  files.test_labels = directory + "/t10k-labels-idx1-ubyte.gz";
  return from_files(files, load_idx);
}

/// Random images with random labels. Each test image is a noisy copy of one of them, so only a search of every shard
/// gets them all right.
Data generate(std::int64_t rows) {
  constexpr std::int64_t pixels = 784;
  const std::int64_t queries = (rows + 5) / 6;
  Data data{.train = co::Tensor::empty(co::DType::u8, {rows, pixels}),
            .train_labels = co::Tensor::empty(co::DType::i64, {rows}),
            .test = co::Tensor::empty(co::DType::u8, {queries, pixels}),
            .test_labels = co::Tensor::empty(co::DType::i64, {queries})};
  const auto train = data.train.mutable_values<std::uint8_t>();
  const auto train_labels = data.train_labels.mutable_values<std::int64_t>();
  const auto test = data.test.mutable_values<std::uint8_t>();
  const auto test_labels = data.test_labels.mutable_values<std::int64_t>();

  std::minstd_rand random(1);
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random()) % limit; };
  for (std::uint8_t& pixel : train) pixel = static_cast<std::uint8_t>(below(192));
  for (std::int64_t& label : train_labels) label = below(10);
  for (std::int64_t query = 0; query < queries; ++query) {
    const std::int64_t original = below(rows);
    test_labels[query] = train_labels[original];
    for (std::int64_t i = 0; i < pixels; ++i) {
      test[(query * pixels) + i] = static_cast<std::uint8_t>(train[(original * pixels) + i] + below(64));
    }
  }
  return data;
}

Data choose_data(const Options& options) {
  if (!options.train.empty()) return from_files(options, [](const std::string& path) { return co::load_npy(path); });
  if (!options.data_set.empty()) return from_data_set(options.data_set);
  if (options.generate != 0) {
    fmt::print("using generated data\n");
    return generate(options.generate);
  }
  if (!std::filesystem::exists(installed_data_set)) {
    fmt::print("using generated data: {} is absent (Debian's dataset-fashion-mnist)\n", installed_data_set);
    return generate(60'000);
  }
  fmt::print("using Fashion-MNIST, by Zalando Research\n");
  return from_data_set(installed_data_set);
}

}  // namespace

co::DType Data::precision() const noexcept {
  const auto fits = [](co::DType dtype) { return dtype == co::DType::f32 || size_of(dtype) < 4; };
  return fits(train.dtype()) && fits(test.dtype()) ? co::DType::f32 : co::DType::f64;
}

Data load_data(const Options& options) {
  Data data = choose_data(options);
  fmt::print("{} training rows and {} test rows, of {} values each\n", data.train.shape()[0], data.test.shape()[0],
             data.train.shape()[1]);
  return data;
}

co::Tensor slice_rows(const co::Tensor& tensor, std::int64_t begin, std::int64_t end) {
  std::vector<std::int64_t> shape(tensor.shape().begin(), tensor.shape().end());
  const std::size_t row_bytes = tensor.size_bytes() / shape[0];
  shape[0] = end - begin;
  return co::Tensor::from_bytes(tensor.dtype(), shape, tensor.bytes().subspan(begin * row_bytes, shape[0] * row_bytes));
}

void report(std::span<const std::int64_t> predictions, const Data& data, const Options& options) {
  if (data.test_labels) {
    const auto truth = data.test_labels.values<std::int64_t>();
    const auto right = std::inner_product(truth.begin(), truth.end(), predictions.begin(), std::int64_t{0}, std::plus(),
                                          std::equal_to());
    fmt::print("{} of {} right\n", right, truth.size());
  }
  if (!options.output.empty()) {
    co::save_npy(options.output, co::Tensor::of<std::int64_t>({predictions.size()}, predictions));
    fmt::print("wrote the predicted labels to {}\n", options.output);
  }
}
