#include <algorithm>

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

using GroupRef = const Owned<Group>&;
using Counts = std::optional<std::vector<std::size_t>>;

Operation on_memory(Async<> wait, const View& from, const View& to) {
  return Operation(std::move(wait), nb::make_tuple(from.owner, to.owner));
}

nb::list to_arrays(std::vector<Tensor> tensors) {
  nb::list arrays;
  for (Tensor& tensor : tensors) arrays.append(to_array(std::move(tensor)));
  return arrays;
}

void bind_on_memory(nb::class_<Owned<Group>>& type) {
  using In = const View&;
  type.def("all_reduce_into",
           [](GroupRef self, In from, In to, Reduce reduce) {
             return on_memory(self->all_reduce_into(from.elements(), to.elements(), reduce), from, to);
           })
      .def("broadcast_in_place",
           [](GroupRef self, In data, int root) {
             return Operation(self->broadcast_in_place(data.elements(), root), data.owner);
           })
      .def("reduce_into",
           [](GroupRef self, In from, In to, int root, Reduce reduce) {
             return on_memory(self->reduce_into(from.elements(), to.elements(), root, reduce), from, to);
           })
      .def("gather_into",
           [](GroupRef self, In from, In to, int root) {
             return on_memory(self->gather_into(from.elements(), to.elements(), root), from, to);
           })
      .def("scatter_into",
           [](GroupRef self, In from, In to, int root) {
             return on_memory(self->scatter_into(from.elements(), to.elements(), root), from, to);
           })
      .def("all_gather_into",
           [](GroupRef self, In from, In to, const Counts& counts) {
             return on_memory(counts ? self->all_gather_into(from.elements(), to.elements(), *counts)
                                     : self->all_gather_into(from.elements(), to.elements()),
                              from, to);
           })
      .def("reduce_scatter_into",
           [](GroupRef self, In from, In to, Reduce reduce, const Counts& counts) {
             return on_memory(counts ? self->reduce_scatter_into(from.elements(), *counts, to.elements(), reduce)
                                     : self->reduce_scatter_into(from.elements(), to.elements(), reduce),
                              from, to);
           })
      .def("all_to_all_into", [](GroupRef self, In from, In to, const Counts& sent, const Counts& received) {
        if (sent.has_value() != received.has_value()) throw nb::value_error("give both lists of counts, or neither");
        return on_memory(sent && received ? self->all_to_all_into(from.elements(), *sent, to.elements(), *received)
                                          : self->all_to_all_into(from.elements(), to.elements()),
                         from, to);
      });
}

void bind_on_tensors(nb::class_<Owned<Group>>& type) {
  using In = const View&;
  type.def("all_gather",
           [](GroupRef self, In data) { return Operation::of(self->all_gather(data.tensor()), to_array); })
      .def("reduce_scatter",
           [](GroupRef self, In data, Reduce reduce) {
             return Operation::of(self->reduce_scatter(data.tensor(), reduce), to_array);
           })
      .def("all_to_all",
           [](GroupRef self, In data) { return Operation::of(self->all_to_all(data.tensor()), to_array); })
      .def("gather",
           [](GroupRef self, In data, int root) { return Operation::of(self->gather(data.tensor(), root), to_array); })
      .def(
          "scatter",
          [](GroupRef self, const View* data, int root) {
            return Operation::of(self->scatter(tensor_of(data), root), to_array);
          },
          nb::arg().none(), nb::arg())
      .def("all_gather_list",
           [](GroupRef self, In data) { return Operation::of(self->all_gather_list(data.tensor()), to_arrays); })
      .def("all_to_all_list", [](GroupRef self, const std::vector<View>& views) {
        std::vector<Tensor> tensors(views.size());
        std::ranges::transform(views, tensors.begin(), &View::tensor);
        return Operation::of(self->all_to_all_list(std::move(tensors)), to_arrays);
      });
}

std::optional<Owned<Group>> own_part(Group part) {
  if (!part) return {};
  return own(std::move(part));
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::enum_<Reduce> reduce(module, "Reduce");
  for (auto each = Reduce::sum; each <= Reduce::bit_xor; each = static_cast<Reduce>(static_cast<int>(each) + 1))
    reduce.value(std::string(to_string(each)).c_str(), each);

  nb::class_<Owned<Group>> type(module, "Group");
  bind_on_memory(type);
  bind_on_tensors(type);
  type.def("barrier", [](GroupRef self) { return Operation(self->barrier()); })
      .def("split",
           [](GroupRef self, int colour, int key) { return Operation::of(self->split(colour, key), own_part); })
      .def("in_step", [](GroupRef self, StepId step) { return own(self->in_step(step)); })
      .def("close", [](GroupRef self) { return Operation(self->close()); })
      .def("rank", [](GroupRef self) { return self->rank(); })
      .def("size", [](GroupRef self) { return self->size(); })
      .def("members", [](GroupRef self) { return to_strings(self->members()); })
      .def("name", [](GroupRef self) { return self->name(); })
      .def("generation", [](GroupRef self) { return self->generation(); })
      .def("joiners_waiting", [](GroupRef self) { return self->joiners_waiting(); });
}

}  // namespace coterie::python
