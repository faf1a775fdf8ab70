#include "collective/engine_table.hpp"

#include <algorithm>
#include <limits>

namespace coterie::detail {
namespace {

constexpr std::size_t remembered_generations = 1024;

bool is_named(std::uint64_t id) noexcept { return (id & named_group_bit) != 0; }

/// The id of the generation, or of the op, that a message is for.
template <class Message>
std::uint64_t engine_key(const Message& message) noexcept {
  return is_named(message.group) ? message.group : message.group + message.target;
}

/// A named group reports every loss as `unavailable`, whose remedy is to regroup.
FailurePtr as_unavailable(const FailurePtr& failure) {
  return make_failure(Error(Code::unavailable, failure->error.message(), failure->error.task()));
}

}  // namespace

EngineTable::EngineTable(std::shared_ptr<Strand> strand, Membership& membership, std::shared_ptr<Allocator> allocator,
                         Combine combine, Host& host)
    : strand_(std::move(strand)),
      membership_(membership),
      allocator_(std::move(allocator)),
      combine_(combine),
      host_(host) {}

std::shared_ptr<GroupEngine> EngineTable::open(GroupEngine::Setup setup) {
  setup.allocator = allocator_;
  setup.combine = combine_;
  setup.shared->strand = strand_;
  GroupEngine::Owner& owner = *this;
  auto engine = std::make_shared<GroupEngine>(std::move(setup), owner);
  engine->shared()->engine = engine;
  return engine;
}

/// Gives a new engine the messages that came before it, and the losses.
void EngineTable::catch_up(GroupEngine& engine, std::uint64_t key, std::span<const MemberId> members) {
  if (const auto early = early_.extract(key)) {
    for (auto& [from, message] : early.mapped()) on_message(from, std::move(message));
  }
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    const FailurePtr gone = membership_.failure_of(members[rank]);
    if (!gone) continue;
    const std::string task = engine.shared()->members[rank].task_name().str();
    return engine.collapse(is_named(key) ? make_failure(blame(gone->error, task)) : gone);
  }
}

std::shared_ptr<GroupEngine> EngineTable::open_group(std::shared_ptr<GroupShared> shared, std::uint64_t id,
                                                     std::vector<MemberId> members) {
  const std::shared_ptr<GroupEngine> engine = groups_[id] = open({std::move(shared), id, members});
  std::erase_if(unknown_senders_, [&](const auto& sender) { return sender.first == id; });
  engine->watch_neighbours();
  if (const auto abort = std::ranges::find(early_aborts_, id, &CollectiveAbort::group); abort != early_aborts_.end())
    engine->leave(abort->failure);
  catch_up(*engine, id, members);
  host_.turn_soon();
  return engine;
}

void EngineTable::close_group(GroupEngine& engine, const Error& reason) {
  engine.end(reason);
  if (closed_.size() == remembered_generations) closed_.pop_front();
  closed_.push_back(engine.id());
  groups_.erase(engine.id());
  host_.turn_soon();
}

void EngineTable::stop_expecting_group() {
  --expected_groups_;
  abort_unknown_groups();
}

void EngineTable::expect_part(std::uint64_t id, bool expected) {
  if (expected) {
    expected_parts_.insert(id);
  } else {
    expected_parts_.erase(id);
    abort_unknown_groups();
  }
}

void EngineTable::abort_unknown_groups() {
  for (auto next = unknown_senders_.begin(); expected_groups_ == 0 && next != unknown_senders_.end();) {
    const std::uint64_t id = next->first;
    next = unknown_senders_.upper_bound({id, std::numeric_limits<MemberId>::max()});
    if (expected_parts_.contains(id)) continue;
    const Error why(Code::unavailable, "it is in another part of the group", membership_.own_task().str());
    refuse_group(id, make_failure(why));
  }
}

void EngineTable::refuse_group(std::uint64_t id, const FailurePtr& failure) {
  const CollectiveAbort abort{id, failure};
  keep_early(id, membership_.self(), abort);
  for (auto sender = unknown_senders_.lower_bound({id, 0}); sender != unknown_senders_.end() && sender->first == id;) {
    send(sender->second, abort);
    sender = unknown_senders_.erase(sender);
    host_.turn_soon();
  }
}

void EngineTable::send_when_linked(const std::string& group, const Contact& process, CollectiveAbort abort) {
  unsent_aborts_[process.task][group] = {process.incarnation, std::move(abort)};
}

void EngineTable::open_op(Id op, std::uint32_t rank, std::span<const Place> places,
                          std::function<void(Outcome)> deliver) {
  if (op <= last_op_ || op <= rank || is_named(op) || rank >= places.size() ||
      places[rank].member != membership_.self())
    throw Error(Code::data_loss, "a malformed instruction: a collective's id or rank is wrong");
  last_op_ = op;
  const auto shared = std::make_shared<GroupShared>();
  shared->topology = {static_cast<std::uint32_t>(places.size()), rank};
  std::vector<MemberId> members;
  for (const Place place : places) {
    members.push_back(place.member);
    shared->members.push_back(membership_.view()->name_of(place));
  }
  const auto hand_over = [this, op](Outcome outcome) {
    Op& ended = ops_.at(op);
    ready_.push_back(ended.engine);  // so that `work` removes it
    if (const auto receiver = std::exchange(ended.deliver, nullptr)) receiver(std::move(outcome));
  };
  const std::shared_ptr<GroupEngine> engine = open({shared, op - rank, members, {}, {}, hand_over});
  ops_.emplace(op, Op{engine, std::move(deliver)});
  catch_up(*engine, op, members);
}

void EngineTable::start_op(Id op, CollectiveSpec spec, Tensor tensor) {
  Operands operands{.input = TensorAccess::buffer(tensor)};
  tensor = {};  // so that the input can be reduced in place
  ops_.at(op).engine->start(0, std::move(spec), std::move(operands), {});
}

void EngineTable::abandon_op(Id op, const FailurePtr& failure) {
  const auto found = ops_.find(op);
  if (found != ops_.end() && std::exchange(found->second.deliver, nullptr)) found->second.engine->collapse(failure);
}

std::vector<DeviceName> EngineTable::awaited_by_op(Id op) const {
  const GroupEngine* engine = find(op);
  return engine != nullptr ? engine->awaited() : std::vector<DeviceName>();
}

GroupEngine* EngineTable::find(std::uint64_t key) const noexcept {
  if (is_named(key)) {
    const auto found = groups_.find(key);
    return found != groups_.end() ? found->second.get() : nullptr;
  }
  const auto found = ops_.find(key);
  return found != ops_.end() ? found->second.engine.get() : nullptr;
}

void EngineTable::send(MemberId to, DataMessage&& message) {
  if (to != membership_.self()) return membership_.links().send(to, std::move(message));
  local_.push_back(std::move(keep(message)));
}

std::uint64_t EngineTable::key_of(const DataMessage& message) noexcept {
  if (const auto* round = std::get_if<Round>(&message)) return engine_key(*round);
  if (const auto* piece = std::get_if<Piece>(&message)) return engine_key(*piece);
  const auto* abort = std::get_if<CollectiveAbort>(&message);
  return abort != nullptr ? engine_key(*abort) : 0;
}

void EngineTable::on_message(MemberId from, DataMessage&& message) {
  const auto* abort = std::get_if<CollectiveAbort>(&message);
  const std::uint64_t key = key_of(message);
  if (GroupEngine* engine = find(key)) {
    if (const auto* round = std::get_if<Round>(&message)) return engine->on_round(from, *round);
    return abort != nullptr ? engine->on_abort(from, *abort)
                            : engine->on_piece(from, std::get<Piece>(std::move(message)));
  }
  keep(message);
  if (!is_named(key)) {
    if (key > last_op_) early_[key].emplace_back(from, std::move(message));
  } else if (std::ranges::count(closed_, key) == 0) {
    // A sender that has aborted and runs nothing waits for nobody. Answering it could start an endless exchange.
    if (abort == nullptr || abort->first.step != 0 || !abort->running.empty()) unknown_senders_.emplace(key, from);
    if (const auto known = std::ranges::find(early_aborts_, key, &CollectiveAbort::group); known != early_aborts_.end())
      return refuse_group(key, FailurePtr(known->failure));
    keep_early(key, from, std::move(message));
    abort_unknown_groups();
  }
}

/// A generation that is aborted before it opens here will run nothing here, so only the abort's cause is kept.
void EngineTable::keep_early(std::uint64_t id, MemberId from, DataMessage&& message) {
  if (std::ranges::count(early_aborts_, id, &CollectiveAbort::group) != 0) return;
  const auto* abort = std::get_if<CollectiveAbort>(&message);
  if (abort == nullptr || abort->first.step != 0) {
    early_[id].emplace_back(from, std::move(message));
    return;
  }
  early_.erase(id);
  if (early_aborts_.size() == remembered_generations) early_aborts_.pop_front();
  early_aborts_.push_back({id, abort->failure});
}

Tensor EngineTable::place_for(MemberId from, const Piece& piece, const Payload& payload) const {
  const GroupEngine* engine = find(engine_key(piece));
  return engine != nullptr ? engine->place_for(from, piece, payload.dtype, payload.length) : Tensor();
}

/// Aborts the unopened generations that `member` has sent something for, since more of it may have been lost.
void EngineTable::drop_early_from(MemberId member, const FailurePtr& failure) {
  for (auto next = early_.lower_bound(named_group_bit); next != early_.end();) {
    const auto& [id, messages] = *next++;
    if (std::ranges::any_of(messages, [&](const auto& message) { return message.first == member; }))
      keep_early(id, member, CollectiveAbort{id, failure});
  }
}

void EngineTable::on_lost(MemberId member, const FailurePtr& failure) {
  const FailurePtr unavailable = as_unavailable(failure);
  for (const auto& [id, engine] : groups_) engine->on_lost(member, unavailable);
  for (const auto& [id, op] : ops_) op.engine->on_lost(member, failure);
  drop_early_from(member, unavailable);
}

void EngineTable::on_reset(MemberId member, const FailurePtr& failure) {
  std::vector<std::shared_ptr<GroupEngine>> engines;
  engines.reserve(groups_.size() + ops_.size());
  for (const auto& [id, engine] : groups_) engines.push_back(engine);
  for (const auto& [id, op] : ops_) engines.push_back(op.engine);
  // The member lives, but may have lost pieces that this task counts as sent, so nothing may go on running.
  for (const auto& engine : engines) {
    if (engine->has_member(member)) engine->collapse(failure);
  }
  drop_early_from(member, failure);
}

void EngineTable::on_linked(MemberId member) {
  const Contact contact = *membership_.contact_of(member);
  for (const auto& [id, engine] : groups_) engine->on_linked(member, contact.task);
  const auto unsent = unsent_aborts_.extract(contact.task);
  if (!unsent) return;
  for (const auto& [group, abort] : unsent.mapped()) {
    if (abort.first == contact.incarnation) send(member, abort.second);
  }
}

void EngineTable::leave_all(const FailurePtr& reason) {
  for (const auto& [id, engine] : groups_) engine->leave(reason);
}

void EngineTable::end_step(StepId step) {
  for (const auto& [id, engine] : groups_) engine->end_step(step);
}

void EngineTable::flush() {
  if (has_work()) host_.turn_soon();
  membership_.links().flush();
}

void EngineTable::work() {
  for (DataMessage& message : std::exchange(local_, {})) on_message(membership_.self(), std::move(message));
  // Engines that are scheduled meanwhile go behind these, and wait for the next turn.
  const auto count = static_cast<std::ptrdiff_t>(ready_.size());
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    const std::shared_ptr<GroupEngine> engine = std::move(ready_[static_cast<std::size_t>(i)]);
    if (engine->shared()->ended) continue;
    engine->work();
    const auto op = ops_.find(engine->id() + engine->shared()->topology.rank);
    if (op != ops_.end() && op->second.engine == engine && !op->second.deliver) ops_.erase(op);
  }
  ready_.erase(ready_.begin(), ready_.begin() + count);
}

void EngineTable::end(const Error& reason) {
  for (const auto& [id, engine] : std::exchange(groups_, {})) engine->end(reason);
  ops_.clear();
  ready_.clear();
  local_.clear();
  early_.clear();
}

void EngineTable::add_to(StatusBuilder& status) const {
  for (const auto& [id, engine] : groups_) engine->add_to(status);
}

void EngineTable::add_to(Stats& stats) const {
  for (const auto& [id, engine] : groups_) engine->add_to(stats);
  for (const auto& [id, op] : ops_) stats.bytes += op.engine->held_bytes();
  for (const auto& [id, messages] : early_) {
    for (const auto& [from, message] : messages) stats.buffered_bytes += tensor_bytes(message);
  }
}

}  // namespace coterie::detail
