#include <coterie/tensor/npy.hpp>

#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/scratch.hpp"
#include "tensor/formats.hpp"
#include "tensor/npy_header.hpp"

using co::Code;
using co::DType;
using co::Order;
using co::Tensor;
using namespace std::string_literals;
namespace fs = std::filesystem;

namespace {

/// A version 1 file, padded as NumPy pads it.
std::string npy(std::string header, const std::string& data = "") {
  while ((header.size() + 11) % 64 != 0) header += ' ';
  header += '\n';
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size() % 256) + static_cast<char>(header.size() / 256) + header +
         data;
}

std::string dict(const std::string& descr, const std::string& shape, const std::string& fortran = "False") {
  return "{'descr': " + descr + ", 'fortran_order': " + fortran + ", 'shape': " + shape + ", }";
}

Tensor load(const std::string& bytes) { return co::load_npy(Scratch().write("in.npy", bytes)); }

template <class... Parts>
void check_refused(const std::string& bytes, Code code, const Parts&... parts) {
  check_error(error_of([&] { load(bytes); }), code, "in.npy", parts...);
}

Tensor noise(DType dtype, const co::Shape& shape) {
  std::minstd_rand random(static_cast<unsigned>(shape.elements()));
  std::vector<std::byte> bytes(shape.elements() * size_of(dtype));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() % (dtype == DType::boolean ? 2 : 256));
  return Tensor::from_bytes(dtype, shape, bytes);
}

Tensor read_from_pipe(const std::string& bytes, const std::shared_ptr<co::detail::Allocator>& allocator) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const std::shared_ptr<int> reader(ends.data(), [](const int* end) { close(*end); });
  const std::jthread writer([&] {
    [[maybe_unused]] const ssize_t written = write(ends[1], bytes.data(), bytes.size());
    close(ends[1]);
  });
  return co::detail::read_npy_file(*reader, [&](DType dtype, const co::Shape& shape) {
    return co::detail::TensorAccess::allocate(dtype, shape, allocator);
  });
}

const std::string little_rows = "\1\0\2\0\3\0\4\0\5\0\6\1"s;
const std::string big_columns = "\0\1\0\4\0\2\0\5\0\3\1\6"s;
Tensor matrix() { return Tensor::of<std::int16_t>({2, 3}, {1, 2, 3, 4, 5, 262}); }

}  // namespace

TEST_CASE("files hold the bytes that NumPy writes", "[npy]") {
  const Scratch scratch;
  const auto saved = [&](const Tensor& tensor, co::NpyOptions options) {
    co::save_npy(scratch.path("a.npy"), tensor, options);
    CHECK(co::load_npy(scratch.path("a.npy")) == tensor);
    return scratch.read("a.npy");
  };
  CHECK(saved(matrix(), {.endian = std::endian::little}) == npy(dict("'<i2'", "(2, 3)"), little_rows));
  CHECK(saved(matrix(), {Order::column_major, std::endian::big}) == npy(dict("'>i2'", "(2, 3)", "True"), big_columns));
  CHECK(saved(Tensor::of<bool>({2}, {true, false}), {}) == npy(dict("'|b1'", "(2,)"), "\1\0"s));
  CHECK(saved(Tensor::scalar(1.0F), {.endian = std::endian::big}) == npy(dict("'>f4'", "()"), "\x3f\x80\0\0"s));
  CHECK(saved(matrix(), {.version = 3}).substr(0, 13) == "\x93NUMPY\3\0\x74\0\0\0{"s);
}

TEST_CASE("every dtype and shape survives every layout", "[npy][shapes]") {
  const Scratch scratch;
  const co::NpyOptions options{GENERATE(Order::row_major, Order::column_major),
                               GENERATE(std::endian::little, std::endian::big), GENERATE(1, 2, 3)};
  for (std::size_t number = 0; number < co::detail::dtype_count; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (dtype == DType::bf16) continue;
    for (const co::Shape& shape : {co::Shape{}, co::Shape{0}, co::Shape{1, 0, 2}, co::Shape{2, 3, 4, 5}}) {
      CAPTURE(to_string(dtype), to_string(shape));
      const Tensor tensor = noise(dtype, shape);
      const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(scratch.path("a.npy").c_str(), "w"), std::fclose);
      REQUIRE(file);
      co::detail::write_image(fileno(file.get()), co::detail::npy_image(tensor, options));
      CHECK(co::load_npy(scratch.path("a.npy")) == noise(dtype, shape));
      CHECK(tensor == noise(dtype, shape));
    }
  }
}

TEST_CASE("headers of other writers are read", "[npy]") {
  CHECK(load(npy(R"({"shape":(2,3,),"fortran_order":False,"descr":"<i2"})", little_rows)) == matrix());
  CHECK(load(npy(dict("'<i2'", "( 2L, 3L )"), little_rows)) == matrix());
  CHECK(load(npy(dict("'?'", "(3,)"), "\0\2\xff"s)) == Tensor::of<bool>({3}, {false, true, true}));
  CHECK(load(npy(dict("'<i2'", "(2, 3)"), little_rows) + npy(dict("'u1'", "()"), "x")) == matrix());
}

TEST_CASE("a truncated or lying file is data loss", "[npy][limits]") {
  const std::string whole = npy(dict("'<i2'", "(2, 3)"), little_rows);
  for (std::size_t size = 1; size < whole.size(); ++size) {
    check_refused(whole.substr(0, size), Code::data_loss, "truncated");
  }
  check_refused("", Code::data_loss, "empty");
  check_refused(whole + "\7\0"s, Code::data_loss, "more than the 12 bytes");
  check_refused(npy(dict("'<f8'", "(1000000, 1000000, 1000)")), Code::data_loss, "needs 8000000000000000 bytes");
  check_refused(npy(dict("'<f8'", "(4294967296, 4294967296)")), Code::data_loss, "overflows");
  check_refused(npy(dict("'<f8'", "(99999999999999999999,)")), Code::data_loss, "extent");
  check_refused(npy(dict("'<f8'", "(-1,)")), Code::data_loss, "extent");
  check_refused(npy(dict("'<f8'", "(1 2)")), Code::data_loss, "',' or ')'");
  check_refused(npy(dict("'<f8'", "(0,)", "1")), Code::data_loss, "True or False");
  check_refused(npy(dict("'<f8'", "(0,), 'shape': (0,)")), Code::data_loss, "twice");
  check_refused(npy(dict("'<f8'", "(0,), 'strides': (8,)")), Code::data_loss, "'strides'");
  check_refused(npy("{'descr': '<f8', 'shape': (0,)}"), Code::data_loss, "'fortran_order' is missing");
  check_refused("\x93NUMPY\2\0\xff\xff\xff\xff{"s, Code::data_loss, "4294967295 bytes");
  check_refused("1.5,2.5\n3.5,4.5\n", Code::data_loss, "no .npy file", "1.5,2.5");
  check_refused("PK\3\4", Code::data_loss, ".npz");
}

TEST_CASE("what only NumPy supports is named", "[npy]") {
  check_refused(npy(dict("'<c8'", "(0,)")), Code::unimplemented, "complex", "'<c8'");
  check_refused(npy(dict("'|O'", "(0,)")), Code::unimplemented, "Python objects");
  check_refused(npy(dict("'<V2'", "(0,)")), Code::unimplemented, "bfloat16");
  check_refused(npy(dict("''", "(0,)")), Code::unimplemented, "unknown type");
  check_refused(npy(dict("[('x', '<f4')]", "(0,)")), Code::unimplemented, "structured");
  check_refused("\x93NUMPY\4\0\0\0\0\0"s, Code::unimplemented, "version 4.0");
}

TEST_CASE("a damaged header is read or refused, and nothing else", "[npy][limits]") {
  const std::string whole = npy(dict("'<i2'", "(2, 3)"));
  for (std::size_t at = 0; at < whole.size(); ++at) {
    for (const char c : "\0\1\xff'\"(){}[],: 09L"s) {
      std::string damaged = whole;
      damaged[at] = c;
      try {
        const co::detail::NpyHeader header = co::detail::parse_npy_header(damaged);
        CHECK(co::detail::parse_npy_header(print_npy_header(header, 2)).shape == header.shape);
      } catch (const co::Error& error) {
        CHECK((error.code() == Code::data_loss || error.code() == Code::unimplemented));
      }
    }
  }
}

TEST_CASE("a pipe is read within the allocator's budget, whatever it claims", "[npy][limits]") {
  const auto allocator = std::make_shared<co::detail::Allocator>(std::size_t{8} << 20U);
  const Tensor tensor = noise(DType::u8, {2'500'000});
  const std::string data(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.size());

  check_error(error_of([&] { read_from_pipe(npy(dict("'|u1'", "(1000000000000,)"), data), allocator); }),
              Code::data_loss, "it has 2500000");
  const Tensor read = read_from_pipe(npy(dict("'|u1'", "(2500000,)"), data), allocator);
  CHECK(read == tensor);
  CHECK(allocator->bytes_in_use() == tensor.size());
}

TEST_CASE("a failed save leaves the old file, and no other", "[npy]") {
  const Scratch scratch;
  const std::string path = scratch.write("a.npy", "old");
  const auto failure = [&](const Tensor& tensor, co::NpyOptions options = {}) {
    return error_of([&] { co::save_npy(path, tensor, options); });
  };
  check_error(failure(Tensor::zeros(DType::bf16, {2})), Code::invalid_argument, "a.npy", "bf16", "f32");
  check_error(failure(Tensor()), Code::invalid_argument, "holds nothing");
  check_error(failure(matrix(), {.version = 4}), Code::invalid_argument, "no 4");

  // A limit on file sizes stands in for a full disk.
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const co::Error full = failure(noise(DType::f32, {1000}));
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  check_error(full, Code::resource_exhausted, "cannot write");

  CHECK(scratch.read("a.npy") == "old");
  CHECK(scratch.names() == std::vector<std::string>{"a.npy"});
}

TEST_CASE("a save keeps a link, and the file's permissions", "[npy]") {
  const Scratch scratch;
  const auto mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_write;
  fs::permissions(scratch.write("real.npy", "old"), mode);
  fs::create_symlink("real.npy", scratch.path("link.npy"));

  co::save_npy(scratch.path("link.npy"), matrix());
  CHECK(fs::is_symlink(scratch.path("link.npy")));
  CHECK(co::load_npy(scratch.path("real.npy")) == matrix());
  CHECK(fs::status(scratch.path("real.npy")).permissions() == mode);
}

TEST_CASE("a path that cannot be used is named", "[npy]") {
  const Scratch scratch;
  check_error(error_of([&] { co::load_npy(scratch.path("none.npy")); }), Code::not_found, "none.npy");
  check_error(error_of([&] { co::load_npy(scratch.path("")); }), Code::invalid_argument, "directory");
  check_error(error_of([&] { co::save_npy(scratch.path("no/a.npy"), matrix()); }), Code::not_found, "no/a.npy");
  check_error(error_of([&] { co::save_npy(scratch.path(""), matrix()); }), Code::invalid_argument, "directory");
}
