// Maps C++ types to Cap'n Proto's by position: a struct's `members` (control_fields.hpp) to the schema's fields, and a
// variant's alternatives to a union's. An optional is a list of at most one element.

#include "wire/control_codec.hpp"

#include <cstring>

#include "wire/capnp.hpp"
#include "wire/control_fields.hpp"

#include <capnp/dynamic.h>
#include <capnp/message.h>
#include <capnp/serialize.h>
#include <control.capnp.h>

namespace coterie::detail {
namespace {

using capnp::DynamicList;
using capnp::DynamicStruct;

capnp::Text::Reader to_text(const std::string& text) { return {text.c_str(), text.size()}; }
std::string from_text(capnp::Text::Reader text) { return {text.cStr(), text.size()}; }

/// Calls `visit(field, member)` for each member of `value`.
void for_each_member(capnp::StructSchema schema, auto& value, const auto& visit) {
  const auto tied = members(value);
  const auto schema_fields = schema.getFields();
  if (schema_fields.size() != std::tuple_size_v<decltype(tied)>)
    throw Error(Code::internal, "a field list disagrees with " + from_text(schema.getProto().getDisplayName()));
  unsigned next = 0;
  std::apply([&](auto&... member) { (visit(schema_fields[next++], member), ...); }, tied);
}

// Writing.

void write_struct(wire::Error::Builder to, const Error& error) {
  to.setCode(static_cast<std::uint8_t>(error.code()));
  to.setMessage(to_text(error.message().substr(0, longest_text)));
  to.setTask(to_text(error.task().substr(0, longest_text)));
  to.setOp(to_text(error.op().substr(0, longest_text)));
}

/// A trace has up to millions of records, so they use the generated accessors and not the slower dynamic ones.
void write_struct(wire::TraceRecord::Builder to, const TraceRecord& record) {
  to.setStart(record.start);
  to.setEnd(record.end);
  to.setStep(record.step);
  to.setId(record.id);
  to.setBytes(record.bytes);
  to.setName(record.name);
  to.setPeer(record.peer);
  to.setDevice(record.device);
  to.setKind(static_cast<std::uint8_t>(record.kind));
  to.setFailed(record.failed);
}

DynamicStruct::Builder init_struct(DynamicStruct::Builder parent, capnp::StructSchema::Field field) {
  return parent.init(field).as<DynamicStruct>();
}
DynamicStruct::Builder init_struct(DynamicList::Builder parent, unsigned index) {
  return parent[index].as<DynamicStruct>();
}

/// Sets `key`, which is a field if `parent` is a struct and an index if it is a list.
template <class T>
void write_value(auto parent, auto key, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    parent.set(key, value);
  } else if constexpr (std::is_enum_v<T>) {
    parent.set(key, static_cast<unsigned>(value));
  } else if constexpr (Is<T, Duration>) {
    parent.set(key, value.count());
  } else if constexpr (Is<T, std::string>) {
    parent.set(key, to_text(value));
  } else if constexpr (Is<T, DeviceName>) {
    parent.set(key, to_text(value.str()));
  } else if constexpr (Is<T, ViewPtr>) {
    write_value(parent, key, *value);
  } else if constexpr (is_instance<T, std::optional>) {
    if (value) write_value(parent.init(key, 1).template as<DynamicList>(), 0U, *value);
  } else if constexpr (is_instance<T, std::vector>) {
    auto list = parent.init(key, static_cast<unsigned>(value.size())).template as<DynamicList>();
    for (unsigned i = 0; i < list.size(); ++i) write_value(list, i, value[i]);
  } else if constexpr (Is<T, Error>) {
    write_struct(init_struct(parent, key).template as<wire::Error>(), value);
  } else if constexpr (Is<T, TraceRecord>) {
    write_struct(init_struct(parent, key).template as<wire::TraceRecord>(), value);
  } else {
    DynamicStruct::Builder to = init_struct(parent, key);
    for_each_member(to.getSchema(), value, [&](auto field, const auto& member) { write_value(to, field, member); });
  }
}

void write_union(DynamicStruct::Builder to, const auto& variant) {
  const auto field = to.getSchema().getUnionFields()[static_cast<unsigned>(variant.index())];
  std::visit([&](const auto& held) { write_value(to, field, held); }, variant);
}

std::vector<std::byte> encode_message(std::uint64_t call, const auto& fill) {
  capnp::MallocMessageBuilder builder;
  auto message = builder.initRoot<wire::Message>();
  message.setCall(call);
  fill(message);
  const auto words = capnp::messageToFlatArray(builder);
  const auto bytes = std::as_bytes(std::span(words.begin(), words.size()));
  return {bytes.begin(), bytes.end()};
}

// Reading.

Error read_error(wire::Error::Reader from) {
  return {std::min(Code{from.getCode()}, Code::unknown), from_text(from.getMessage()), from_text(from.getTask()),
          from_text(from.getOp())};
}

TraceRecord read_record(wire::TraceRecord::Reader from) {
  return {from.getStart(), from.getEnd(),    from.getStep(),
          from.getId(),    from.getBytes(),  from.getName(),
          from.getPeer(),  from.getDevice(), TraceRecord::Kind{from.getKind()},
          from.getFailed()};
}

class ControlReader {
 public:
  /// Cap'n Proto lets an element take a byte or less, so the memory for lists is limited by the message's size.
  explicit ControlReader(std::size_t message_bytes) : list_budget_(32 * message_bytes) {}

  /// Reads alternative number `which`. Throws `unimplemented` if `Variant` has none, and `Error` for any other fault.
  template <class Variant, unsigned I = 0>
  Variant read_union([[maybe_unused]] DynamicStruct::Reader from, unsigned which) {
    if constexpr (I == std::variant_size_v<Variant>) {
      throw Error(Code::unimplemented, "this release knows no call of kind " + std::to_string(which));
    } else {
      if (which != I) return read_union<Variant, I + 1>(from, which);
      try {
        return read<std::variant_alternative_t<I, Variant>>(from.get(from.getSchema().getUnionFields()[I]));
      } catch (const kj::Exception& exception) {
        throw Error(Code::invalid_argument, exception.getDescription().cStr());
      }
    }
  }

 private:
  template <class T>
  T read(const capnp::DynamicValue::Reader& from) {
    if constexpr (std::is_arithmetic_v<T>) {
      return from.as<T>();
    } else if constexpr (std::is_enum_v<T>) {
      return T{from.as<std::underlying_type_t<T>>()};
    } else if constexpr (Is<T, Duration>) {
      return Duration(from.as<double>());
    } else if constexpr (Is<T, std::string> || Is<T, DeviceName>) {
      return from_text(from.as<capnp::Text>());
    } else if constexpr (Is<T, ViewPtr>) {
      return std::make_shared<const View>(read<View>(from));
    } else if constexpr (is_instance<T, std::optional>) {
      const auto list = from.as<DynamicList>();
      return list.size() != 0 ? T(read<typename T::value_type>(list[0])) : std::nullopt;
    } else if constexpr (Is<T, Error>) {
      return read_error(from.as<wire::Error>());
    } else if constexpr (Is<T, TraceRecord>) {
      return read_record(from.as<wire::TraceRecord>());
    } else {
      T value{};
      read_into(value, from);
      if constexpr (requires { validate(value); }) validate(value);
      return value;
    }
  }

  template <class T>
  void read_into(std::vector<T>& elements, const capnp::DynamicValue::Reader& from) {
    const auto list = from.as<DynamicList>();
    expect_valid(list.size() <= list_budget_ / sizeof(T), "a list is longer than its message");
    list_budget_ -= list.size() * sizeof(T);
    elements.reserve(list.size());
    for (const auto element : list) elements.push_back(read<T>(element));
  }
  void read_into(auto& value, const capnp::DynamicValue::Reader& from) {
    const auto source = from.as<DynamicStruct>();
    for_each_member(source.getSchema(), value,
                    [&]<class T>(auto field, T& member) { member = this->read<T>(source.get(field)); });
  }

  std::size_t list_budget_;
};

Result<Request> read_request(wire::Request::Reader from, std::size_t message_bytes) {
  try {
    return ControlReader(message_bytes).read_union<Request>(from, from.which());
  } catch (const Error& error) {
    return error;
  }
}

Result<Reply> read_reply(wire::Reply::Reader from, std::size_t message_bytes) {
  try {
    return ControlReader(message_bytes).read_union<Reply>(from, from.which());
  } catch (const Error& error) {
    return Error(Code::unavailable, "a malformed answer: " + error.message());
  }
}

}  // namespace

std::vector<std::byte> encode_request(std::uint64_t call, const Request& request) {
  return encode_message(call, [&](wire::Message::Builder to) { write_union(to.initRequest(), request); });
}

std::vector<std::byte> encode_answer(std::uint64_t call, const Result<Reply>& answer) {
  return encode_message(call, [&](wire::Message::Builder to) {
    answer ? write_union(to.initReply(), *answer) : write_struct(to.initError(), answer.error());
  });
}

std::vector<std::byte> encode_cancellation(std::uint64_t call) {
  return encode_message(call, [](wire::Message::Builder to) { to.setCancellation(); });
}

ControlMessage decode_control(std::span<const std::byte> bytes) {
  const auto malformed = [](const std::string& what) {
    return Error(Code::data_loss, "a malformed control message: " + what);
  };
  // Cap'n Proto reads aligned words, and a frame may begin at any byte.
  auto words = kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word));
  if (words.size() < 2) throw malformed("it is too short");
  std::memcpy(words.asBytes().begin(), bytes.data(), words.asBytes().size());
  try {
    // Each word is read about once, so this limit stops only pointers that share a target to inflate a small message.
    capnp::ReaderOptions options;
    options.traversalLimitInWords = 2 * words.size();
    capnp::FlatArrayMessageReader reader(words, options);
    const auto from = reader.getRoot<wire::Message>();
    switch (from.which()) {
      case wire::Message::REQUEST:
        return {from.getCall(), read_request(from.getRequest(), bytes.size())};
      case wire::Message::REPLY:
        return {from.getCall(), read_reply(from.getReply(), bytes.size())};
      case wire::Message::ERROR:
        return {from.getCall(), Result<Reply>(read_error(from.getError()))};
      case wire::Message::CANCELLATION:
        return {from.getCall()};
    }
  } catch (const kj::Exception& exception) {
    throw malformed(exception.getDescription().cStr());
  }
  throw malformed("an unknown kind");
}

}  // namespace coterie::detail
