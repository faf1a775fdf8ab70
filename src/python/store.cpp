#include "python/bindings.hpp"

namespace coterie::python {
namespace {

std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
KeyLifetime lifetime_of(bool with_task) { return with_task ? KeyLifetime::task : KeyLifetime::store; }

nb::list list_bytes(const std::vector<std::string>& keys) {
  nb::list all;
  for (const std::string& key : keys) all.append(to_bytes(key));
  return all;
}

}  // namespace

void bind_store(nb::module_& module) {
  using Self = const Owned<Store>&;
  using Bytes = const nb::bytes&;
  nb::class_<Owned<Store>>(module, "Store")
      .def("set",
           [](Self self, Bytes key, Bytes value, bool with_task) {
             return Operation(self->set(from_bytes(key), from_bytes(value), lifetime_of(with_task)));
           })
      .def("get", [](Self self, Bytes key) { return Operation::of(self->get(from_bytes(key)), to_bytes); })
      .def("try_get",
           [](Self self, Bytes key) {
             return Operation::of(self->try_get(from_bytes(key)), [](const std::optional<std::string>& value) {
               return value ? nb::object(to_bytes(*value)) : nb::none();
             });
           })
      .def("add",
           [](Self self, Bytes key, std::int64_t amount, bool with_task) {
             return Operation::of(self->add(from_bytes(key), amount, lifetime_of(with_task)), std::identity());
           })
      .def("compare_set",
           [](Self self, Bytes key, const std::optional<nb::bytes>& expected, Bytes value, bool with_task) {
             const auto wanted = expected ? std::optional(from_bytes(*expected)) : std::nullopt;
             return Operation::of(self->compare_set(from_bytes(key), wanted, from_bytes(value), lifetime_of(with_task)),
                                  std::identity());
           })
      .def("erase", [](Self self, Bytes key) { return Operation::of(self->erase(from_bytes(key)), std::identity()); })
      .def("list", [](Self self, Bytes folder) { return Operation::of(self->list(from_bytes(folder)), list_bytes); })
      .def("barrier", [](Self self, Bytes name, const std::vector<std::string>& tasks) {
        return Operation(self->barrier(from_bytes(name), to_names(tasks)));
      });
}

}  // namespace coterie::python
