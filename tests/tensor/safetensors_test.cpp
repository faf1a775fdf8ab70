#include "support/catch.hpp"
#include "support/scratch.hpp"
#include "tensor/formats.hpp"

#include <optional>
#include <string>
#include <vector>

using co::Code;
using co::DType;
using co::Tensor;
using namespace std::string_literals;

namespace {

std::string framed(const std::string& json, const std::string& data = "", std::optional<std::uint64_t> length = {}) {
  std::string bytes;
  for (unsigned i = 0; i < 8; ++i) bytes += static_cast<char>(length.value_or(json.size()) >> (8 * i));
  return bytes + json + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

std::string written(const std::vector<std::string>& names, const std::vector<Tensor>& tensors) {
  const Scratch scratch;
  const co::detail::File file(scratch.path("f"), O_WRONLY | O_CREAT, 0600);
  co::detail::write_image(file.descriptor(), co::detail::safetensors_image(names, tensors));
  return scratch.read("f");
}

Tensor parsed(const std::string& bytes, const std::optional<std::string>& name = {},
              const co::detail::Allocate& allocate = Tensor::empty) {
  const Scratch scratch;
  const co::detail::File file(scratch.write("f", bytes), O_RDONLY);
  return co::detail::read_safetensors(file.descriptor(), name, allocate);
}

Tensor never_allocate(DType /*dtype*/, const co::Shape& /*shape*/) { throw co::Error(Code::internal, "allocated"); }

void check_lost(const std::string& bytes, std::string_view why) {
  check_error(error_of([&] { parsed(bytes, "a", never_allocate); }), Code::data_loss, why);
}

}  // namespace

TEST_CASE("a safetensors file has its widest tensors first, and aligned data", "[safetensors]") {
  const std::string json = "{" + entry("b", "I16", "[]", "[0,2]") + "," + entry("a", "U8", "[1,3]", "[2,5]") + "}";
  const std::string padding((8 - (json.size() % 8)) % 8, ' ');
  CHECK(written({"a", "b"}, {Tensor::of<std::uint8_t>({1, 3}, {1, 2, 3}), Tensor::scalar<std::int16_t>(0x0405)}) ==
        framed(json + padding, "\5\4\1\2\3"));
  CHECK(written({}, {}) == framed("{}      "));
}

TEST_CASE("every dtype and shape comes back from a safetensors file by its name", "[safetensors]") {
  std::vector<std::string> names;
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < co::detail::dtype_count; ++i) {
    for (const co::Shape& shape : {co::Shape{}, co::Shape{1, 0, 2}, co::Shape{3, 5}}) {
      std::vector<std::byte> bytes(shape.elements() * size_of(static_cast<DType>(i)));
      for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = static_cast<std::byte>((at * 7) + i);
      tensors.push_back(Tensor::from_bytes(static_cast<DType>(i), shape, bytes));
      // Long enough that the header is read in several pieces.
      names.push_back("\"caf\xc3\xa9\"\n" + std::string(1000, '.') + std::to_string(names.size()));
    }
  }
  const std::string file = written(names, tensors);
  for (std::size_t i = 0; i < names.size(); ++i) CHECK(parsed(file, names[i]) == tensors[i]);
  check_error(error_of([&] { parsed(file); }), Code::invalid_argument, "'name'", "and 31 more");
}

TEST_CASE("metadata, unknown fields and other tensors' unknown dtypes are passed over", "[safetensors]") {
  const std::string one = R"({"__metadata__":{"shape":"x"},"a":{"note":[{"dtype":-1}],"data_offsets":[0,2],)"
                          R"("shape":[2],"dtype":"BOOL"}} )";
  CHECK(parsed(framed(one, "\0\7"s)) == Tensor::of<bool>({2}, {false, true}));

  const std::string two =
      framed("{" + entry("a", "U8", "[]", "[1,2]") + "," + entry("b", "F8_E4M3", "[1]", "[0,1]") + "}", "\1\2");
  CHECK(parsed(two, "a") == Tensor::scalar<std::uint8_t>(2));
  check_error(error_of([&] { parsed(two, "b"); }), Code::unimplemented, "F8_E4M3");
  check_error(error_of([&] { parsed(two, "c"); }), Code::not_found, "'c'", "'a', 'b'");
}

TEST_CASE("a lying safetensors file is refused before any allocation", "[safetensors][limits]") {
  const auto only = [](const std::string& shape, const std::string& offsets) {
    return framed("{" + entry("a", "I16", shape, offsets) + "}", "1234");
  };
  check_lost(only("[500000000000]", "[0,1000000000000]"), "truncated");
  check_lost(only("[500000000000]", "[0,4]"), "does not fit");
  check_lost(only("[4294967296,4294967296]", "[0,0]"), "tensor 'a'");
  check_lost(only("[18446744073709551615]", "[0,4]"), "tensor 'a'");
  check_lost(only("[2]", "[18446744073709551614,2]"), "does not fit");
  check_lost(only("[1]", "[0,2]"), "need only 2");
  check_lost(only("[1]", "[2,4]"), "begins at byte 2");
  for (const char* shape : {"[-2]", "[2.0]", "[[2]]", "2", "\"2\"", "{}", "null"}) {
    check_lost(only(shape, "[0,4]"), "bad shape");
  }
  for (const char* offsets : {"[]", "[4]", "[0,4,4]", "[0,4,4,4]"}) check_lost(only("[2]", offsets), "data_offsets");

  const std::string a = entry("a", "I16", "[2]", "[0,4]");
  check_lost(framed("{" + a + "," + entry("b", "I16", "[2]", "[0,4]") + "}", "1234"), "begins at byte 0");
  check_lost(framed("{" + a + "," + a + "}", "1234"), "twice");
  check_lost(framed(R"({"a":{"shape":[],"shape":[]}})"), "twice");
  check_lost(framed(R"({"a":{"shape":[0],"data_offsets":[0,0]}})"), "needs a dtype");
  check_lost(framed(R"({"a":{"dtype":[1]}})"), "bad dtype");
  check_lost(framed(R"({"a":[]})"), "bad description");
  check_lost(framed("[]"), "no JSON object");
  check_lost(framed("{} x"), "JSON");
  check_lost(framed(""), "JSON");
  check_lost(framed(R"({"__metadata__":)" + std::string(100'000, '[')), "nested");
  check_lost(framed("{}", "", 90'000'000), "truncated");
  check_lost(framed("{}", "", ~std::uint64_t{0}), "claims");
}

TEST_CASE("a safetensors file that is cut or damaged anywhere is read or refused", "[safetensors][limits]") {
  const std::string whole = written({"a", "b"}, {Tensor::of<float>({2}, {1, 2}), Tensor::scalar(true)});
  for (std::size_t at = 0; at < whole.size(); ++at) {
    check_lost(whole.substr(0, at), "truncated");
    for (const char c : "\0\xff\"{}[],:9-"s) {
      std::string damaged = whole;
      damaged[at] = c;
      try {
        const Tensor read = parsed(damaged, "a");
        CHECK(read.size() == 2);
      } catch (const co::Error& error) {
        CHECK((error.code() == Code::data_loss || error.code() == Code::not_found ||
               error.code() == Code::unimplemented));
      }
    }
  }
}

TEST_CASE("each tensor to save needs a name of its own", "[safetensors]") {
  const auto refusal = [](const std::vector<std::string>& names) {
    return error_of([&] { written(names, {Tensor::scalar(1), Tensor::scalar(2)}); });
  };
  check_error(refusal({"a"}), Code::invalid_argument, "1 for 2");
  check_error(refusal({"a", "a"}), Code::invalid_argument, "twice");
  check_error(refusal({"a", ""}), Code::invalid_argument, "named ''");
  check_error(refusal({"a", "__metadata__"}), Code::invalid_argument, "__metadata__");
  check_error(refusal({"a", "\xff"}), Code::invalid_argument, "UTF-8");
}

TEST_CASE("a .npy file that is too short or too long is refused before any allocation", "[npy][limits]") {
  const Scratch scratch;
  co::save_npy(scratch.path("f"), Tensor::of<float>({2}, {1, 2}));
  const std::string whole = scratch.read("f");
  for (const std::string& bytes : {whole.substr(0, whole.size() - 1), whole + "x"}) {
    const co::detail::File file(scratch.write("f", bytes), O_RDONLY);
    check_error(error_of([&] { co::detail::read_npy_file(file.descriptor(), never_allocate); }), Code::data_loss);
  }
}
