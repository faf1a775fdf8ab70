#include "command/values.hpp"
#include "base/text.hpp"
#include "command/credentials.hpp"

#include "support/catch.hpp"
#include "support/scratch.hpp"

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

using namespace co::detail;
using co::Code;

TEST_CASE("sizes take binary and decimal units", "[command]") {
  CHECK(parse_size("0") == 0);
  CHECK(parse_size("1234") == 1234);
  CHECK(parse_size("4k") == 4096);
  CHECK(parse_size("512M") == 536'870'912);
  CHECK(parse_size("2GiB") == 2'147'483'648);
  CHECK(parse_size("1.5 Gi") == 1'610'612'736);
  CHECK(parse_size("4.1GB") == 4'100'000'000);
  for (const char* bad : {"", "M", "-1", "1,5G", "1e3", "2GiBs", "1..2K", "0.1", "99999999999T"}) {
    check_error(error_of([&] { parse_size(bad); }), Code::invalid_argument, bad);
  }
}

TEST_CASE("times are seconds unless they say otherwise", "[command]") {
  CHECK(parse_duration("30").count() == 30);
  CHECK(parse_duration("1.5s").count() == 1.5);
  CHECK(parse_duration("500ms").count() == 0.5);
  CHECK(parse_duration("2m").count() == 120);
  for (const char* bad : {"", "0", "-1s", "soon", "5 days"}) {
    check_error(error_of([&] { parse_duration(bad); }), Code::invalid_argument, bad, "30s");
  }
}

TEST_CASE("an attribute's type follows from its text", "[command]") {
  using Integers = std::vector<std::int64_t>;
  using Reals = std::vector<double>;
  const std::vector<std::pair<std::string, co::AttributeValue>> cases{
      {"true", true},
      {"False", false},
      {"3", std::int64_t{3}},
      {"-9007199254740993", std::int64_t{-9007199254740993}},
      {"18446744073709551615", std::numeric_limits<std::uint64_t>::max()},
      {"+1e-3", 1e-3},
      {"2.", 2.0},
      {"-inf", -std::numeric_limits<double>::infinity()},
      {"[]", Integers{}},
      {"[ 1, -2 ]", Integers{1, -2}},
      {"(3,)", Integers{3}},
      {"2,3", Integers{2, 3}},
      {"[1,2.5]", Reals{1, 2.5}},
      {"f32", std::string("f32")},
      {"a=b,c", std::string("a=b,c")},
      {"'3'", std::string("3")},
      {"", std::string()}};
  for (const auto& [text, value] : cases) {
    CAPTURE(text);
    const co::Attribute attribute = parse_attribute("name=" + text);
    CHECK(attribute.name == "name");
    CHECK((attribute.value == value));
  }

  const auto failure = [](const char* text) { return error_of([&] { parse_attribute(text); }); };
  check_error(failure("k"), Code::invalid_argument, "NAME=VALUE");
  check_error(failure("=3"), Code::invalid_argument, "NAME=VALUE");
  check_error(failure("k=[1,2"), Code::invalid_argument, "no list");
  check_error(failure("k=[1,,2]"), Code::invalid_argument, "no list");
  check_error(failure("k=18446744073709551616"), Code::invalid_argument, "out of range");
}

TEST_CASE("every quota can be set by its name", "[command][limits]") {
  co::Quotas quotas;
  for (const char* text : {"tensor_bytes=1.5G", "tensor_rank=2", "frame_bytes = 64M", "batch_ops=1K", "function_ops=5",
                           "contexts=6", "handles=7MB", "strangers=8", "trace_events=9"}) {
    parse_quota(text, quotas);
  }
  const std::vector<std::size_t> set{quotas.tensor_bytes, quotas.tensor_rank,  quotas.frame_bytes,
                                     quotas.batch_ops,    quotas.function_ops, quotas.contexts,
                                     quotas.handles,      quotas.strangers,    quotas.trace_events};
  CHECK(set == std::vector<std::size_t>{3U << 29U, 2, 64U << 20U, 1024, 5, 6, 7'000'000, 8, 9});

  const auto failure = [](std::string_view text) {
    co::Quotas fresh;
    return error_of([&] { parse_quota(text, fresh); });
  };
  check_error(failure("contexts"), Code::invalid_argument, "NAME=VALUE", "trace_events");
  check_error(failure("context=1"), Code::invalid_argument, "'context' is no quota", "contexts, handles");
  check_error(failure("contexts="), Code::invalid_argument, "no size");
  check_error(failure("contexts=-1"), Code::invalid_argument, "no size");
  check_error(failure("contexts=1.5"), Code::invalid_argument, "no whole number");
  check_error(failure("frame_bytes=2G"), Code::invalid_argument, "frame_bytes", "at most");
}

TEST_CASE("a secret loses its last line break, and is never empty", "[command][auth]") {
  const Scratch scratch;
  const auto read_secret = [](const std::string& file) { return CredentialFlags{file, {}}.read_secret(); };
  CHECK(read_secret(scratch.write("key", " two\nlines \r\n")) == " two\nlines ");
  check_error(error_of([&] { read_secret(scratch.write("key", "\n")); }), Code::invalid_argument, "key", "empty");
  check_error(error_of([&] { read_secret(scratch.path("none")); }), Code::not_found, "none");
}

TEST_CASE("control characters never reach the terminal", "[command]") {
  CHECK(plain_text("a\nb\r\x1b[2J\x7f") == R"(a\x0ab\x0d\x1b[2J\x7f)");
  CHECK(plain_text("\xc2\x9b \x9b \xe0\x80\x9b \xe2\x82") == R"(\xc2\x9b \x9b \xe0\x80\x9b \xe2\x82)");
  CHECK(plain_text("größe € 🙂") == "größe € 🙂");
}
