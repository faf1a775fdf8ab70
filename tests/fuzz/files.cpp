// Files of tensors: `.npy` and safetensors.

#include <sys/mman.h>

#include <array>

#include "fuzz/target.hpp"
#include "tensor/formats.hpp"
#include "tensor/npy_header.hpp"

namespace fuzz {
namespace {

using coterie::Code;
using coterie::DType;
using coterie::Shape;
using coterie::Tensor;
using coterie::detail::File;
using coterie::detail::FileImage;

File file_of(std::string_view bytes) {
  File file(memfd_create("fuzz", MFD_CLOEXEC));
  coterie::detail::write_fully(file.descriptor(), std::as_bytes(std::span(bytes)));
  require(lseek(file.descriptor(), 0, SEEK_SET) == 0, "a file in memory can be made");
  return file;
}

/// The least that a pipe holds.
constexpr std::size_t pipe_bytes = 4096;

File pipe_of(std::string_view bytes) {
  std::array<int, 2> ends{};
  require(pipe2(ends.data(), O_CLOEXEC) == 0, "a pipe can be made");
  coterie::detail::write_fully(File(ends[1]).descriptor(), std::as_bytes(std::span(bytes)));
  return File(ends[0]);
}

std::string bytes_of(const FileImage& image) {
  std::string bytes = image.header;
  for (const Tensor& tensor : image.tensors) {
    for (const std::byte byte : tensor.bytes()) bytes += static_cast<char>(byte);
  }
  return bytes;
}

/// Bit for bit, so that a NaN equals itself.
bool identical(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && std::ranges::equal(a.bytes(), b.bytes());
}

coterie::detail::Allocate at_most(std::size_t bytes) {
  return [bytes](DType dtype, const Shape& shape) {
    require(shape.elements() <= bytes / size_of(dtype), "a reader allocates only for bytes that exist");
    return Tensor::empty(dtype, shape);
  };
}

void check_tensor(const Tensor& tensor) {
  require(tensor.size() == tensor.shape().elements() && !to_string(tensor).empty(), "a tensor fills its shape");
  if (tensor.dtype() != DType::boolean) return;
  require(std::ranges::all_of(tensor.bytes(), [](std::byte b) { return b <= std::byte{1}; }), "a boolean is 0 or 1");
}

Tensor counting(DType dtype, const Shape& shape) {
  Tensor tensor = Tensor::empty(dtype, shape);
  unsigned next = 0;
  for (std::byte& byte : tensor.mutable_bytes()) byte = std::byte(next++ % (dtype == DType::boolean ? 2 : 251));
  return tensor;
}

/// Each choice is made by other bits of `choices`.
coterie::NpyOptions npy_layout(std::size_t choices) {
  return {choices % 2 == 0 ? coterie::Order::row_major : coterie::Order::column_major,
          choices / 2 % 2 == 0 ? std::endian::little : std::endian::big, static_cast<int>(1 + (choices % 3))};
}

std::optional<Tensor> npy_in(const File& file, std::size_t most) {
  return unless_refused({Code::data_loss, Code::unimplemented},
                        [&] { return coterie::detail::read_npy_file(file.descriptor(), at_most(most)); });
}

void run_npy(std::string_view input) {
  const std::optional<Tensor> tensor = npy_in(file_of(input), input.size());
  if (input.size() <= pipe_bytes) {
    const std::optional<Tensor> piped = npy_in(pipe_of(input), std::size_t{1} << 20U);
    require(tensor ? piped && identical(*tensor, *piped) : !piped, "a pipe gives what a file gives");
  }
  if (!tensor) return;
  check_tensor(*tensor);
  const std::string saved = bytes_of(coterie::detail::npy_image(*tensor, npy_layout(input.size())));
  const std::optional<Tensor> again = npy_in(file_of(saved), saved.size());
  require(again && identical(*again, *tensor), "a saved tensor reads back");
}

Strings npy_seeds() {
  const std::array<Shape, 5> shapes{Shape{2, 3}, Shape{}, Shape{0, 4}, Shape{2, 1, 3}, Shape{5}};
  Strings seeds;
  for (std::size_t i = 0; i < coterie::detail::dtype_count; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (dtype == DType::bf16) continue;
    seeds.push_back(bytes_of(coterie::detail::npy_image(counting(dtype, shapes[i % shapes.size()]), npy_layout(i))));
  }
  seeds.push_back(seeds[0] + seeds[1]);
  // With no data, a shape can change without making the file too short.
  const std::string header = R"({"shape":(0L,7,1),"fortran_order":True,"descr":">i2"})";
  seeds.push_back(std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header);
  return seeds;
}

std::optional<Tensor> safetensor_in(std::string_view bytes, const std::optional<std::string>& name) {
  return unless_refused({Code::data_loss, Code::unimplemented, Code::not_found, Code::invalid_argument}, [&] {
    return coterie::detail::read_safetensors(file_of(bytes).descriptor(), name, at_most(bytes.size()));
  });
}

/// A mutation that changes the length of a header seldom mends the number before it. So an input that starts with `{`
/// is also read as a header, a zero byte and the data.
std::string with_length(std::string_view input) {
  const std::string_view header = input.substr(0, input.find('\0'));
  std::string file;
  for (unsigned shift = 0; shift < 64; shift += 8) file += static_cast<char>(std::uint64_t{header.size()} >> shift);
  return file.append(header).append(input.substr(std::min(header.size() + 1, input.size())));
}

void read_safetensors_file(std::string_view file) {
  const Strings names{"a"};
  for (const auto& name : {std::optional<std::string>(), std::optional(names[0])}) {
    const std::optional<Tensor> tensor = safetensor_in(file, name);
    if (!tensor) continue;
    check_tensor(*tensor);
    const auto again = safetensor_in(bytes_of(coterie::detail::safetensors_image(names, {&*tensor, 1})), name);
    require(again && identical(*again, *tensor), "a saved tensor reads back");
  }
}

void run_safetensors(std::string_view input) {
  read_safetensors_file(input);
  if (input.starts_with('{')) read_safetensors_file(with_length(input));
}

Strings safetensors_seeds() {
  const Strings names{"a", "b\n\xc3\xa9"};
  Strings seeds;
  for (std::size_t i = 0; i < coterie::detail::dtype_count; ++i) {
    const std::array tensors{counting(static_cast<DType>(i), {2, 3}), counting(DType::i16, {i % 3})};
    const std::size_t count = 1 + (i % 2);
    seeds.push_back(bytes_of(coterie::detail::safetensors_image({names.data(), count}, {tensors.data(), count})));
  }
  seeds.push_back(R"({"__metadata__":{"k":"v"},"a":{"dtype":"BOOL","shape":[2],"data_offsets":[0,2],"x":[{}]}})" +
                  std::string("\0\7\0", 3));
  seeds.emplace_back(R"({"a":{"dtype":"F64","shape":[0,9],"data_offsets":[0,0]},)"
                     R"("b":{"dtype":"F8_E4M3","shape":[],"data_offsets":[0,0]}})");
  return seeds;
}

}  // namespace

Target npy() {
  return {"npy",
          run_npy,
          npy_seeds,
          {"\x93NUMPY", "'descr'", "'fortran_order'", "'shape'", "True", "False", "'<f8'", "'|b1'", "'>c16'", "'|O'",
           "[('a','<i4')]", "0,", "1,1,1,1,", "4294967296,", "9223372036854775807,"}};
}

Target safetensors() {
  return {"safetensors",
          run_safetensors,
          safetensors_seeds,
          {R"("__metadata__":)", R"("dtype":)", R"("shape":)", R"("data_offsets":)", R"("BF16")", R"("U8")", "[0,0]",
           R"("c":{"dtype":"I8","shape":[0],"data_offsets":[0,0]},)", "null", "true", "-1", "1e3", "\\ud83d\\ude00",
           "1,1,1,1,", "4294967296,", "18446744073709551615"}};
}

}  // namespace fuzz
