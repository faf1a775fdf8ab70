#include "client/placer.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

Id Placer::mirror(HandleState& handle, const std::shared_ptr<Member>& member, std::uint16_t device) {
  std::erase_if(handle.mirrors, [](const HandleState::Mirror& known) { return known.member->failure != nullptr; });
  auto mirror = std::ranges::find_if(handle.mirrors, [&](const HandleState::Mirror& known) {
    return known.member == member && known.device == device;
  });
  if (mirror == handle.mirrors.end()) {
    mirror = handle.mirrors.insert(mirror, {member, device});
  } else if (mirror->faults == member->faults || handle.member->failure) {
    return mirror->id;
  } else {
    temporary(member, mirror->id);  // it may hold an error that a fresh copy would not
  }
  mirror->faults = member->faults;
  mirror->id = writer_.copy(handle.member, handle.id, member, device, true);
  if (context_.placement_log) {
    log_.push_back(
        fmt::format("copying an input from {} to {}", handle.device->name.str(), member->name_of(device).str()));
  }
  return mirror->id;
}

Id Placer::predecessor(const HandleState& handle, const std::shared_ptr<Member>& member, std::uint16_t device) {
  return handle.member == member ? handle.id
                                 : temporary(member, writer_.copy(handle.member, handle.id, member, device, false));
}

Id Placer::failure(const std::shared_ptr<Member>& departed, const std::shared_ptr<Member>& member,
                   std::uint16_t device) {
  return temporary(member, writer_.copy(departed, 0, member, device, false));
}

Id Placer::tensor(const Tensor& tensor, const std::shared_ptr<Member>& member, std::uint16_t device) {
  return temporary(member, writer_.put(member, device, tensor));
}

Id Placer::temporary(const std::shared_ptr<Member>& member, Id id) {
  temporaries_.emplace_back(member, id);
  return id;
}

void Placer::release_temporaries() {
  for (const auto& [member, id] : temporaries_) writer_.release(member, id);
  temporaries_.clear();
}

std::string misplaced(std::string_view input, const DeviceName& home, const DeviceName& needed) {
  return fmt::format("{} is on {}, but is needed on {}; under Placement::strict, move it with to()", input, home.str(),
                     needed.str());
}

}  // namespace coterie::detail
