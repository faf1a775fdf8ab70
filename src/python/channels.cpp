#include "python/bindings.hpp"

namespace coterie::python {

void bind_channels(nb::module_& module) {
  using Channels = const Owned<Rendezvous>&;
  using Text = const std::string&;
  nb::class_<Owned<Rendezvous>>(module, "Rendezvous")
      .def("send", [](Channels self, Text to, Text name,
                      const View& data) { return Operation(self->send(to, name, data.tensor())); })
      .def("try_send",
           [](Channels self, Text to, Text name, const View& data) { return self->try_send(to, name, data.tensor()); })
      .def("send_from",
           [](Channels self, Text to, Text name, const View& data) {
             return Operation(self->send_from(to, name, data.elements()), data.owner);
           })
      .def("recv", [](Channels self, Text from, Text name) { return Operation::of(self->recv(from, name), to_array); })
      .def("recv_any", [](Channels self, Text name) { return Operation::of(self->recv_any(name), to_fields); })
      .def("recv_value",
           [](Channels self, Text from, Text name, Text signature) {
             return Operation::of(detail::receive_encoded(*self, from, name, lasting_signature(signature)),
                                  [](Tensor encoded) { return open_value(std::move(encoded)); });
           })
      .def("recv_any_value",
           [](Channels self, Text name) { return Operation::of(self->recv_any(name), to_value_fields); })
      .def("recv_into",
           [](Channels self, Text from, Text name, const View& out) {
             return Operation::of(self->recv_into(from, name, out.elements()), std::identity(), out.owner);
           })
      .def("abort", [](Channels self, std::uint8_t code, Text message) { self->abort(Error(Code{code}, message)); });

  using Box = const Owned<Mailbox>&;
  nb::class_<Owned<Mailbox>>(module, "Mailbox")
      .def("recv", [](Box self) { return Operation::of(self->recv(), to_fields); })
      .def("recv_value", [](Box self) { return Operation::of(self->recv(), to_value_fields); })
      .def("try_recv",
           [](Box self) -> nb::object {
             std::optional<Message> message = self->try_recv();
             return message ? nb::object(to_fields(std::move(*message))) : nb::none();
           })
      .def("size", [](Box self) { return self->size(); })
      .def("close", [](Box self) { self->close(); });
}

}  // namespace coterie::python
