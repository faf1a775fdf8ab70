#include <coterie/step/rendezvous.hpp>

#include <coterie/step/exchange.hpp>

namespace coterie {
namespace {

using detail::Exchange;

Exchange& checked(const std::shared_ptr<Exchange>& exchange) {
  if (!exchange) throw Error(Code::failed_precondition, "the rendezvous is empty");
  return *exchange;
}

Async<> send_on(std::shared_ptr<Exchange> exchange, Exchange::End end, DeviceName to, std::string name, Tensor tensor) {
  if (tensor.on_device()) tensor = tensor.to_host();
  co_await checked(exchange).send(end, std::move(to), std::move(name), std::move(tensor));
}

Async<Tensor> receive_from(std::shared_ptr<Exchange> exchange, Exchange::End end, std::optional<DeviceName> from,
                           std::string name) {
  detail::Delivery delivery = co_await checked(exchange).receive(end, std::move(from), std::move(name));
  co_return std::move(delivery.tensor);
}

Async<Message> receive_from_any(std::shared_ptr<Exchange> exchange, Exchange::End end, std::string name) {
  detail::Delivery delivery = co_await checked(exchange).receive(end, std::nullopt, std::move(name));
  co_return Message{exchange->name_of(delivery.from), std::move(delivery.tensor)};
}

}  // namespace

Async<> Rendezvous::send(DeviceName to, std::string name, Tensor tensor) const {
  return send_on(exchange_, {step_, device_}, std::move(to), std::move(name), std::move(tensor));
}

bool Rendezvous::try_send(const DeviceName& to, const std::string& name, const Tensor& tensor) const {
  return checked(exchange_).try_send({step_, device_}, to, name, tensor.to_host());
}

Async<Tensor> Rendezvous::recv(DeviceName from, std::string name) const {
  return receive_from(exchange_, {step_, device_}, std::move(from), std::move(name));
}

Async<Message> Rendezvous::recv_any(std::string name) const {
  return receive_from_any(exchange_, {step_, device_}, std::move(name));
}

void Rendezvous::abort(const Error& error) const { checked(exchange_).abort(step_, error); }

}  // namespace coterie
