#include <coterie/rendezvous/rendezvous.hpp>

#include "rendezvous/channel_table.hpp"

namespace coterie {
namespace {

using detail::ChannelTable;

ChannelTable& checked(const std::shared_ptr<ChannelTable>& channels) {
  if (!channels) throw Error(Code::failed_precondition, "the rendezvous is empty");
  return *channels;
}

Async<> send_on(std::shared_ptr<ChannelTable> channels, ChannelTable::End end, DeviceName to, std::string name,
                Tensor tensor) {
  if (tensor.on_device()) tensor = tensor.to_host();
  const std::optional<detail::Future<>> accepted = checked(channels).begin_send(end, to, name, std::move(tensor));
  if (!accepted) co_return;
  try {
    co_await accepted->wait();
    accepted->take();
  } catch (const Error&) {
    channels->drop_cancelled(end, name);
    throw;
  }
}

/// Gives a `Tensor` from one source, or a `Message` from any.
template <class T>
Async<T> receive_on(std::shared_ptr<ChannelTable> channels, ChannelTable::End end, DeviceName from, std::string name) {
  constexpr bool from_any = std::is_same_v<T, Message>;
  const detail::Future<detail::Delivery> arrival =
      checked(channels).begin_receive(end, from_any ? nullptr : &from, name);
  try {
    if (!arrival.ready_soon()) co_await arrival.wait();
    detail::Delivery delivery = arrival.take();
    if constexpr (from_any) {
      co_return Message{channels->name_of(delivery.from), std::move(delivery.tensor)};
    } else {
      co_return std::move(delivery.tensor);
    }
  } catch (const Error&) {
    channels->drop_cancelled(end, name);
    throw;
  }
}

}  // namespace

Async<> Rendezvous::send(DeviceName to, std::string name, Tensor tensor) const {
  return send_on(channels_, {step_, device_}, std::move(to), std::move(name), std::move(tensor));
}

bool Rendezvous::try_send(const DeviceName& to, const std::string& name, const Tensor& tensor) const {
  return checked(channels_).try_send({step_, device_}, to, name, tensor.to_host());
}

Async<Tensor> Rendezvous::recv(DeviceName from, std::string name) const {
  return receive_on<Tensor>(channels_, {step_, device_}, std::move(from), std::move(name));
}

Async<Message> Rendezvous::recv_any(std::string name) const {
  return receive_on<Message>(channels_, {step_, device_}, {}, std::move(name));
}

void Rendezvous::abort(const Error& error) const { checked(channels_).abort(step_, error); }

}  // namespace coterie
