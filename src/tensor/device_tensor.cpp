// Tensors whose elements are in a `DeviceMemory`.

#include <coterie/tensor/tensor.hpp>

#include "base/refuse.hpp"

namespace coterie {
namespace {

/// One allocation in a `DeviceMemory`. The buffer of a tensor on a device points to its `Allocation`, and owns it.
struct Allocation {
  Allocation(std::shared_ptr<DeviceMemory> owner, std::size_t bytes)
      : memory(std::move(owner)), size(bytes), address(memory->allocate(size)) {
    if (address != nullptr) return;
    detail::refuse<Code::resource_exhausted>("the device has no memory for a tensor of {} bytes", size);
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { memory->deallocate(address, size); }

  static const Allocation& behind(const detail::Buffer& buffer) noexcept {
    return *reinterpret_cast<const Allocation*>(buffer.data());
  }

  std::shared_ptr<DeviceMemory> memory;
  std::size_t size;
  void* address;
};

}  // namespace

const void* Tensor::device_address() const& {
  if (on_device()) return Allocation::behind(buffer_).address;
  if (!buffer_) detail::refuse("the tensor holds nothing");
  if (size() == 0) return nullptr;
  detail::refuse<Code::failed_precondition>("the tensor is in the host's memory, not a device's; use Call::to_device");
}

void* Tensor::mutable_device_address() & {
  if (on_device() && !buffer_.unique()) {
    *this = detail::TensorAccess::to_device(to_host(), Allocation::behind(buffer_).memory);
  }
  return const_cast<void*>(device_address());
}

Tensor Tensor::to_host() const { return detail::TensorAccess::to_host(*this, nullptr); }

void Tensor::refuse_host_access() const {
  detail::refuse<Code::failed_precondition>(
      "the tensor {}{} is in a device's memory, which the host cannot read; use device_address or "
      "to_host",
      to_string(dtype_), to_string(shape_));
}

namespace detail {

Tensor TensorAccess::allocate_on(const std::shared_ptr<DeviceMemory>& memory, DType dtype, Shape shape) {
  const std::size_t size = shape.elements() * size_of(dtype);
  if (size == 0) return Tensor::empty(dtype, std::move(shape));
  const auto allocation = std::make_shared<Allocation>(memory, size);
  Tensor tensor(dtype, std::move(shape), Buffer::adopt(allocation.get(), size, allocation));
  tensor.on_device_ = true;
  return tensor;
}

const DeviceMemory* TensorAccess::memory(const Tensor& tensor) noexcept {
  return tensor.on_device() ? Allocation::behind(tensor.buffer_).memory.get() : nullptr;
}

Tensor TensorAccess::to_device(const Tensor& tensor, const std::shared_ptr<DeviceMemory>& memory) {
  if (tensor.size() == 0 || TensorAccess::memory(tensor) == memory.get()) return tensor;
  const Tensor source = tensor.to_host();
  Tensor copy = allocate_on(memory, tensor.dtype(), tensor.shape());
  memory->copy_to_device(source.bytes(), Allocation::behind(copy.buffer_).address);
  return copy;
}

Tensor TensorAccess::to_host(const Tensor& tensor, std::shared_ptr<Allocator> allocator) {
  if (!tensor.on_device()) return tensor;
  const Allocation& source = Allocation::behind(tensor.buffer_);
  Tensor copy = allocate(tensor.dtype(), tensor.shape(), std::move(allocator));
  source.memory->copy_to_host(source.address, copy.mutable_bytes());
  if (copy.dtype() == DType::boolean) normalise_booleans(copy.mutable_bytes());
  return copy;
}

}  // namespace detail
}  // namespace coterie
