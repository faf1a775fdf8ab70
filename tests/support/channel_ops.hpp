#pragma once

// Ops with which a test uses a worker's end of the rendezvous.

#include <coterie/client/device.hpp>
#include <coterie/kernel/registry.hpp>
#include <coterie/rendezvous/rendezvous.hpp>

#include <string>
#include <utility>

inline coterie::Async<> send_kernel(coterie::Call& call, coterie::Tensor x) {
  co_await call.rendezvous().send(call.attr<std::string>("peer"), call.attr<std::string>("name"), std::move(x));
}

inline coterie::Async<coterie::Tensor> recv_kernel(coterie::Call& call) {
  co_return co_await call.rendezvous().recv(call.attr<std::string>("peer"), call.attr<std::string>("name"));
}

inline coterie::Registry with_channel_ops(coterie::Registry ops = coterie::Registry::standard()) {
  ops.add("Send", send_kernel).add("Recv", recv_kernel);
  return ops;
}

inline coterie::Handle send_from(const coterie::Device& device, const std::string& to, const std::string& name,
                                 const coterie::Tensor& tensor) {
  return device.run("Send", tensor, coterie::attr("peer", to), coterie::attr("name", name));
}

inline coterie::Handle recv_on(const coterie::Device& device, const std::string& from, const std::string& name) {
  return device.run("Recv", coterie::attr("peer", from), coterie::attr("name", name));
}
