#include <coterie/client/device.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "client/state.hpp"

namespace coterie {
namespace detail {
namespace {

constexpr std::size_t most_attribute_bytes = 1U << 20U;

/// One `Device::run`. It checks everything before it writes anything, so a wrong call leaves no trace.
class Issue {
 public:
  Issue(const DeviceState& device, std::string_view op, Arguments& arguments)
      : device_(device), op_(op), arguments_(arguments), writer_(*device.context->outbox) {}

  /// Returns what there is to log about silent copies.
  std::vector<std::string> write(std::span<Handle> outputs) {
    writer_.check_open();
    member_ = &member_of(device_, writer_);
    const std::uint32_t number = check_op(outputs.size());
    check_arguments();

    for (const Arguments::Input& input : arguments_.inputs) {
      operands_.push_back(input.handle != nullptr ? place(*ClientAccess::state(*input.handle))
                                                  : temporary(writer_.put(*member_, device_.index, *input.tensor)));
    }
    for (const Handle* handle : arguments_.predecessors) {
      const HandleState& earlier = *ClientAccess::state(*handle);
      const bool here = earlier.member == *member_;
      operands_.push_back(here ? earlier.id
                               : temporary(writer_.copy(earlier.member, earlier.id, *member_, device_.index, false)));
    }
    Id id = writer_.name(outputs.size());
    writer_.add(*member_,
                {.device = device_.index,
                 .inputs = static_cast<std::uint16_t>(arguments_.inputs.size()),
                 .predecessors = static_cast<std::uint16_t>(arguments_.predecessors.size()),
                 .attributes = static_cast<std::uint16_t>(arguments_.attributes.size()),
                 .op = number,
                 .id = id},
                operands_, arguments_.attributes);
    for (const Id spent : temporaries_) writer_.release(*member_, spent);
    if (device_.context->mode == Mode::sync) writer_.hold_for(*member_);
    for (Handle& output : outputs) {
      HandleState& state = *ClientAccess::state(output);
      state.member = *member_;
      state.id = id++;
    }
    return std::move(copies_);
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(Code::invalid_argument, why, (*member_)->task.str(), std::string(op_));
  }

  std::uint32_t check_op(std::size_t outputs) const {
    const Member& member = **member_;
    if (!member.ops) return 0;  // a missing task, on which everything fails anyway
    const OpTable::Entry op = member.ops->find(op_, arguments_.inputs.size(), member.task);
    if (outputs != std::max(op.outputs, 1U)) {
      refuse(fmt::format("the op has {0} output{1}, not {2}: call run<{3}>", op.outputs, op.outputs == 1 ? "" : "s",
                         outputs, std::max(op.outputs, 1U)));
    }
    return op.number;
  }

  const HandleState& checked(const Handle& handle, std::string_view role, std::size_t index) const {
    const auto& state = ClientAccess::state(handle);
    if (!state) refuse(fmt::format("{} {} is an empty handle", role, index));
    if (state->device->context != device_.context) refuse(fmt::format("{} {} belongs to another context", role, index));
    return *state;
  }

  void check_arguments() const {
    if (std::max(arguments_.inputs.size(), arguments_.predecessors.size()) > Op::any_number) {
      refuse(fmt::format("an op takes at most {} inputs, and as many after handles", Op::any_number));
    }
    std::size_t put_bytes = 0;
    for (std::size_t i = 0; i < arguments_.inputs.size(); ++i) {
      const Arguments::Input& input = arguments_.inputs[i];
      if (input.tensor != nullptr) {
        if (!*input.tensor) refuse(fmt::format("input {} is a tensor that holds nothing", i));
        put_bytes += input.tensor->size_bytes();
        continue;
      }
      const DeviceState& home = *checked(*input.handle, "input", i).device;
      if (device_.context->placement == Placement::strict &&
          (home.post != device_.post || home.index != device_.index)) {
        refuse(fmt::format("input {} is on {}, but the op is on {}; under Placement::strict, move it with to()", i,
                           home.name.str(), device_.name.str()));
      }
    }
    for (std::size_t i = 0; i < arguments_.predecessors.size(); ++i)
      checked(*arguments_.predecessors[i], "after handle", i);

    std::size_t weight = 0;
    for (auto given = arguments_.attributes.begin(); given != arguments_.attributes.end(); ++given) {
      weight += weight_of(*given);
      if (weight > most_attribute_bytes) refuse("the attributes take more than 1 MiB; pass large data as a tensor");
      if (std::ranges::find(arguments_.attributes.begin(), given, given->name, &Attribute::name) != given) {
        refuse(fmt::format("attribute '{}' is given twice", given->name));
      }
    }
    writer_.check_room(**member_, put_bytes);
  }

  Id temporary(Id id) {
    temporaries_.push_back(id);
    return id;
  }

  /// The input's id on this device, after a silent copy if it needs one.
  Id place(HandleState& input) {
    if (input.member == *member_ && input.device->index == device_.index) return input.id;
    std::erase_if(input.mirrors, [](const HandleState::Mirror& mirror) { return mirror.member->failure != nullptr; });
    auto mirror = std::ranges::find_if(input.mirrors, [this](const HandleState::Mirror& known) {
      return known.member == *member_ && known.device == device_.index;
    });
    if (mirror == input.mirrors.end()) {
      mirror = input.mirrors.insert(mirror, {*member_, device_.index});
    } else if (mirror->faults == writer_.faults() || input.member->failure) {
      return mirror->id;
    } else {
      temporary(mirror->id);  // it may hold an error that a fresh copy would not
    }
    mirror->faults = writer_.faults();
    mirror->id = writer_.copy(input.member, input.id, *member_, device_.index, true);
    if (device_.context->placement_log) {
      copies_.push_back(
          fmt::format("copying an input of {} from {} to {}", op_, input.device->name.str(), device_.name.str()));
    }
    return mirror->id;
  }

  const DeviceState& device_;
  const std::string_view op_;
  Arguments& arguments_;
  Outbox::Writer writer_;
  const std::shared_ptr<Member>* member_ = nullptr;
  SmallVector<Id, 4> operands_;
  SmallVector<Id, 4> temporaries_;
  std::vector<std::string> copies_;
};

}  // namespace

const std::shared_ptr<const DeviceState>& state_of(const Device& device) {
  const auto& state = ClientAccess::state(device);
  if (!state) throw Error(Code::failed_precondition, "the device is empty: get one from Context::device");
  return state;
}

const std::shared_ptr<Member>& member_of(const DeviceState& device, const Outbox::Writer& /*locked*/) {
  const std::shared_ptr<Member>& member = device.post->member;
  if (device.index >= member->devices && !member->failure) {
    throw Error(Code::not_found, fmt::format("the task's replacement has no {}", device.name.str()),
                member->task.str());
  }
  return member;
}

}  // namespace detail

using detail::Outbox;

Handle Device::put(Tensor tensor) const {
  auto handle = std::make_shared<detail::HandleState>(detail::state_of(*this));
  if (!tensor) throw Error(Code::invalid_argument, "the tensor to put holds nothing");
  Outbox::Writer writer(*state_->context->outbox);
  writer.check_open();
  handle->member = detail::member_of(*state_, writer);
  writer.check_room(*handle->member, tensor.size_bytes());
  handle->id = writer.put(handle->member, state_->index, std::move(tensor));
  return detail::ClientAccess::make<Handle>(std::move(handle));
}

void Device::issue(std::string_view op, detail::Arguments&& arguments, std::span<Handle> outputs) const {
  const auto& device = detail::state_of(*this);
  for (Handle& output : outputs) detail::ClientAccess::state(output) = std::make_shared<detail::HandleState>(device);
  const std::vector<std::string> copies = detail::Issue(*device, op, arguments).write(outputs);

  const LogSink& sink = device->context->placement_log;
  if (!sink) return;
  for (const std::string& line : copies) detail::log(sink, LogLevel::info, line);
  detail::log(sink, LogLevel::info, fmt::format("running {} on {}", op, device->name.str()));
}

std::size_t Device::count_outputs(std::string_view op, std::size_t inputs) const {
  const detail::DeviceState& device = *detail::state_of(*this);
  const Outbox::Writer locked(*device.context->outbox);
  const detail::Member& member = *device.post->member;
  return member.ops ? std::max(member.ops->find(op, inputs, member.task).outputs, 1U) : 1;
}

DeviceName Device::name() const { return detail::state_of(*this)->name; }

Locality Device::locality() const {
  const detail::DeviceState& device = *detail::state_of(*this);
  const Outbox::Writer locked(*device.context->outbox);
  const std::string& host = device.post->member->host;
  return {host, !host.empty() && host == device.context->host};
}

bool Device::alive() const {
  const detail::DeviceState& device = *detail::state_of(*this);
  const Outbox::Writer locked(*device.context->outbox);
  return locked.open() && !device.post->member->failure;
}

bool operator==(const Device& a, const Device& b) noexcept {
  if (!a.state_ || !b.state_) return a.state_ == b.state_;
  return a.state_->post == b.state_->post && a.state_->index == b.state_->index;
}

}  // namespace coterie
