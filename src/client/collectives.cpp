// A client's collectives, as dataflow. Every crossing between devices is spelt out with `to`, so that none is silent.

#include <coterie/client/collectives.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "client/state.hpp"
#include "kernel/builtin.hpp"

namespace coterie::ops {
namespace {

namespace builtin = detail::builtin;
using Handles = std::vector<Handle>;

/// What a tensor is cut into shares of.
enum class Unit : std::uint8_t { rows, elements };

[[noreturn]] void refuse_collective(std::string_view collective, std::string why) {
  throw Error(Code::invalid_argument, std::move(why), {}, std::string(collective));
}

const detail::ContextState* context_of(const Device& device) { return detail::state_of(device)->context.get(); }

Device within_step(const Step& step, const Device& device) { return step ? step.device(device) : device; }

/// Where each member's ops run. It checks them all first, so that a wrong call issues nothing.
std::vector<Device> places_of(std::string_view collective, const std::vector<Device>& devices, const Step& step) {
  if (devices.empty()) refuse_collective(collective, "there are no members");
  if (devices.size() >= detail::Op::any_number) {
    refuse_collective(collective, fmt::format("there must be fewer than {} members", detail::Op::any_number));
  }
  std::vector<Device> places;
  places.reserve(devices.size());
  for (const Device& device : devices) {
    if (!device) refuse_collective(collective, fmt::format("rank {} is empty", places.size()));
    if (context_of(device) != context_of(devices[0])) {
      refuse_collective(collective, fmt::format("ranks 0 and {} belong to different contexts", places.size()));
    }
    places.push_back(within_step(step, device));
  }
  return places;
}

std::vector<Device> places_of(std::string_view collective, const Handles& members, const Step& step) {
  std::vector<Device> devices;
  devices.reserve(members.size());
  for (const Handle& member : members) devices.push_back(member ? member.device() : Device());
  return places_of(collective, devices, step);
}

/// `make(0)`, `make(1)` and so on.
template <class Make>
Handles by_rank(std::size_t size, const Make& make) {
  Handles handles;
  handles.reserve(size);
  for (std::size_t rank = 0; rank < size; ++rank) handles.push_back(make(rank));
  return handles;
}

Handles brought_to(const Device& place, const Handles& handles) {
  return by_rank(handles.size(), [&](std::size_t rank) { return handles[rank].to(place); });
}

std::vector<After> after_all(const Handles& handles) {
  std::vector<After> all;
  all.reserve(handles.size());
  for (const Handle& handle : handles) all.push_back(after(handle));
  return all;
}

/// A member's tensor, ready to be shared out. Everything else starts from this one op, so that a handle with no tensor
/// is one failure, and a tensor on a device of the user's is read from it once.
struct Offer {
  Offer(Device where, const Handle& member) : place(std::move(where)) {
    auto outputs = place.run<2>(builtin::describe, member);
    layout = std::move(outputs[0]);
    whole = std::move(outputs[1]);
  }

  Handle share(Unit unit, std::size_t parts, std::size_t index) const {
    return place.run(builtin::share, whole, attr("flat", unit == Unit::elements), attr("parts", parts),
                     attr("index", index));
  }

  Device place;
  Handle layout;
  Handle whole;
};

/// One collective in which every member gives a tensor. Rank 0 alone compares their layouts, so that a mismatch is one
/// failure. The tensors set out meanwhile, and only what would mix them waits for the verdict.
class Round {
 public:
  Round(std::string_view collective, const Handles& members, const Step& step, bool needs_numbers = false) {
    offers_.reserve(members.size());
    for (const Device& place : places_of(collective, members, step))
      offers_.emplace_back(place, members[offers_.size()]);
    const Device& judge = offers_[0].place;
    verdict_ = judge.run(builtin::agree, each([&](const Offer& offer) { return offer.layout.to(judge); }),
                         attr("collective", collective), attr("numbers", needs_numbers));
  }

  /// On each member, its share of all the tensors, combined.
  Handles reduced(Unit unit, Reduce reduce) const {
    return each([&](const Offer& own) {
      return own.place.run(builtin::combine, shares_for(own, unit), after(verdict_),
                           attr("reduce", static_cast<int>(reduce)));
    });
  }
  /// On each member, all of `shares`, in the shape of the tensors that they were cut from.
  Handles assembled(const Handles& shares) const {
    return each(
        [&](const Offer& own) { return own.place.run(builtin::assemble, own.layout, brought_to(own.place, shares)); });
  }
  Handles gathered() const {
    const Handles wholes = each([](const Offer& offer) { return offer.whole; });
    return each([&](const Offer& own) { return joined_for(own, brought_to(own.place, wholes)); });
  }
  Handles exchanged() const {
    return each([&](const Offer& own) { return joined_for(own, shares_for(own, Unit::rows)); });
  }

 private:
  template <class Make>
  Handles each(const Make& make) const {
    return by_rank(offers_.size(), [&](std::size_t rank) { return make(offers_[rank]); });
  }
  Handles shares_for(const Offer& own, Unit unit) const {
    const auto rank = static_cast<std::size_t>(&own - offers_.data());
    return each([&](const Offer& offer) { return offer.share(unit, offers_.size(), rank).to(own.place); });
  }
  Handle joined_for(const Offer& own, const Handles& parts) const {
    return own.place.run(builtin::join_rows, parts, after(verdict_));
  }

  std::vector<Offer> offers_;
  Handle verdict_;
};

void check_reduction(std::string_view collective, Reduce reduce) {
  if (reduce > Reduce::mean) refuse_collective(collective, fmt::format("{} is no Reduce", static_cast<int>(reduce)));
}

}  // namespace

std::vector<Handle> all_reduce(const std::vector<Handle>& members, Reduce reduce, const Step& step) {
  check_reduction("all_reduce", reduce);
  const Round round("all_reduce", members, step, true);
  // By elements, so that a tensor with few rows is shared out evenly too.
  return round.assembled(round.reduced(Unit::elements, reduce));
}

std::vector<Handle> reduce_scatter(const std::vector<Handle>& members, Reduce reduce, const Step& step) {
  check_reduction("reduce_scatter", reduce);
  return Round("reduce_scatter", members, step, true).reduced(Unit::rows, reduce);
}

std::vector<Handle> all_gather(const std::vector<Handle>& members, const Step& step) {
  return Round("all_gather", members, step).gathered();
}

std::vector<Handle> all_to_all(const std::vector<Handle>& members, const Step& step) {
  return Round("all_to_all", members, step).exchanged();
}

std::vector<Handle> broadcast(const Handle& root, const std::vector<Device>& devices, const Step& step) {
  const std::vector<Device> places = places_of("broadcast", devices, step);
  if (!root) refuse_collective("broadcast", "the root is an empty handle");
  if (context_of(root.device()) != context_of(places[0])) {
    refuse_collective("broadcast", "the root and the devices belong to different contexts");
  }
  const Offer offer(within_step(step, root.device()), root);

  // The root sends each element once, and the other workers pass their shares on to each other.
  const auto is_relay = [&](const Device& place) { return place != offer.place && place.name().job() != "client"; };
  std::vector<Device> relays;
  std::ranges::copy_if(places, std::back_inserter(relays), is_relay);
  const Handles shares = by_rank(relays.size(), [&](std::size_t index) {
    return offer.share(Unit::elements, relays.size(), index).to(relays[index]);
  });

  return by_rank(places.size(), [&](std::size_t rank) {
    const Device& place = places[rank];
    const Handle own_layout = offer.layout.to(place);
    if (is_relay(place)) return place.run(builtin::assemble, own_layout, brought_to(place, shares));
    return place.run(builtin::assemble, own_layout, root.to(place), after_all(shares));
  });
}

std::vector<Handle> barrier(const std::vector<Handle>& members, const Step& step) {
  const std::vector<Device> places = places_of("barrier", members, step);
  const Handle all = places[0].run(builtin::join, after_all(members));
  return by_rank(places.size(),
                 [&](std::size_t rank) { return rank == 0 ? all : places[rank].run(builtin::join, after(all)); });
}

}  // namespace coterie::ops
