#include <coterie/store/store.hpp>

#include "store/store_host.hpp"

namespace coterie {
namespace {

using detail::StoreCall;
using detail::StoreHost;
using Action = StoreCall::Action;

/// Gives what `pick` makes of the holder's reply.
template <class T>
Async<T> ask(std::shared_ptr<const detail::StoreState> state, StoreCall call, T (*pick)(StoreCall::Reply&)) {
  if (!state) throw Error(Code::failed_precondition, "the store is empty: get one from a context, a session or a call");
  std::function<Async<StoreCall::Reply>()> make = [weak = state->host, call = std::move(call)]() mutable {
    if (auto host = weak.lock()) return StoreHost::ask(std::move(host), std::move(call));
    throw Error(Code::aborted, "the store's context or server has ended");
  };
  StoreCall::Reply reply = co_await state->strand->run(std::move(make));
  co_return pick(reply);
}

void nothing(StoreCall::Reply& /*reply*/) {}
bool was_found(StoreCall::Reply& reply) { return reply.found; }

}  // namespace

Async<> Store::set(std::string key, std::string value, KeyLifetime lifetime) const {
  return ask(state_, {Action::set, std::move(key), std::move(value), {}, 0, lifetime == KeyLifetime::task}, nothing);
}

Async<std::string> Store::get(std::string key) const {
  return ask(state_, {Action::get, std::move(key)}, +[](StoreCall::Reply& reply) { return std::move(reply.value); });
}

Async<std::optional<std::string>> Store::try_get(std::string key) const {
  return ask(
      state_, {Action::try_get, std::move(key)},
      +[](StoreCall::Reply& reply) { return reply.found ? std::optional(std::move(reply.value)) : std::nullopt; });
}

Async<std::int64_t> Store::add(std::string key, std::int64_t amount, KeyLifetime lifetime) const {
  return ask(
      state_, {Action::add, std::move(key), {}, {}, amount, lifetime == KeyLifetime::task},
      +[](StoreCall::Reply& reply) { return reply.number; });
}

Async<bool> Store::compare_set(std::string key, std::optional<std::string> expected, std::string value,
                               KeyLifetime lifetime) const {
  return ask(
      state_,
      {Action::compare_set, std::move(key), std::move(value), std::move(expected), 0, lifetime == KeyLifetime::task},
      was_found);
}

Async<bool> Store::erase(std::string key) const { return ask(state_, {Action::erase, std::move(key)}, was_found); }

Async<std::vector<std::string>> Store::list(std::string folder) const {
  return ask(
      state_, {Action::list, std::move(folder)}, +[](StoreCall::Reply& reply) { return std::move(reply.names); });
}

Async<> Store::barrier(std::string name, std::vector<DeviceName> tasks) const {
  return ask(state_, {.action = Action::barrier, .key = std::move(name), .tasks = std::move(tasks)}, nothing);
}

std::string Store::to_bytes(const Tensor& encoded) {
  if (detail::bundle_of(encoded) != nullptr)
    throw Error(Code::invalid_argument, "the store takes no tensors: use a variable, a channel or a mailbox");
  return {reinterpret_cast<const char*>(encoded.bytes().data()), encoded.size_bytes()};
}

}  // namespace coterie
