#include "link/loans.hpp"

#include <coterie/base/recycler.hpp>

#include <sys/mman.h>

#include "base/checked_mutex.hpp"
#include "base/file.hpp"
#include "base/fork.hpp"

namespace coterie::detail {
namespace {

/// Linux allows a process about 65,000 mappings in all.
constexpr std::size_t most_regions = 8192;

[[noreturn]] void refuse_loan() { throw Error(Code::data_loss, "a tensor lies outside the memory that was shared"); }

}  // namespace

/// The tags of dropped tensors. Any thread may drop one, even after the link has ended.
struct Loans::Returns {
  CheckedMutex mutex;
  LoanNotes::Numbers tags;
  std::atomic<bool> any{false};
  std::function<void()> on_first;
  const std::uint32_t depth = fork_depth();
};

/// The peer's pages, mapped here.
struct Loans::Region {
  Region(void* start, std::size_t bytes) noexcept : data(static_cast<std::byte*>(start)), length(bytes) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { munmap(data, length); }

  std::byte* data;
  std::size_t length;
};

struct Loans::Borrowed : Pages {
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() {
    if (returns->depth != fork_depth()) return;  // a forked child has no link
    {
      const std::lock_guard lock(returns->mutex);
      returns->tags.push_back(forks() == forks_before ? tag : tag | LoanNotes::still_read);
      if (returns->any.exchange(true)) return;
    }
    returns->on_first();
  }

  std::shared_ptr<Region> region;
  std::shared_ptr<Returns> returns;
  std::uint32_t tag = 0;
  std::uint32_t forks_before = forks();
};

Loans::Loans(Stream& stream, std::function<void()> on_returning)
    : stream_(stream), returns_(std::make_shared<Returns>()) {
  returns_->on_first = std::move(on_returning);
}

std::optional<SharedRef> Loans::lend(const Tensor& tensor, std::uint32_t tag) {
  const Buffer& buffer = TensorAccess::buffer(tensor);
  const Pages* pages = buffer.pages();
  // Booleans are copied, because the receiver must check them and the lender could change shared bytes afterwards.
  if (pages == nullptr || tensor.dtype() == DType::boolean) return std::nullopt;
  const auto offset = static_cast<std::uint64_t>(buffer.data() - pages->data);
  if (!pages->own) {
    const auto& borrowed = static_cast<const Borrowed&>(*pages);
    if (borrowed.returns != returns_) return std::nullopt;
    return SharedRef{.offset = offset, .echo_of = borrowed.tag};
  }
  if (lent_.find(tag) != nullptr) return std::nullopt;
  std::optional<SharedRef> loan = share_region(static_cast<const Mapping&>(*pages));
  if (!loan) return loan;
  loan->offset = offset;
  lent_.insert(tag, {tensor, loan->region});
  return loan;
}

std::optional<SharedRef> Loans::share_region(const Mapping& mapping) {
  if (mapping.descriptor() < 0) return std::nullopt;
  const auto found = shared_.find(&mapping);
  if (found != shared_.end() && !found->second.mapping.expired()) return SharedRef{.region = found->second.number};
  if (found != shared_.end()) resolve_region(found->second.number, false);
  if (copies_left_ != 0) {
    --copies_left_;
    return std::nullopt;
  }
  if (shared_.size() == most_regions || !stream_.send_descriptor(mapping.descriptor())) return std::nullopt;
  shared_[&mapping] = {mapping.weak_from_this(), ++last_number_};
  shared_by_number_[last_number_] = &mapping;
  ++unconfirmed_;
  return SharedRef{.region = last_number_, .region_length = mapping.length};
}

/// Records that the peer has mapped `region` or, if not `mapped`, stops sharing it and tells the peer to unmap it.
void Loans::resolve_region(std::uint64_t region, bool mapped) {
  const auto numbered = shared_by_number_.find(region);
  if (numbered == shared_by_number_.end()) return;
  const auto known = shared_.find(numbered->second);
  if (!std::exchange(known->second.confirmed, true)) --unconfirmed_;
  if (mapped) return;
  shared_.erase(known);
  shared_by_number_.erase(numbered);
  notes_.forgotten.push_back(region);
}

bool Loans::sweep() {
  for (auto next = shared_.begin(); next != shared_.end();) {
    const SharedRegion& known = (next++)->second;
    if (known.mapping.expired()) resolve_region(known.number, false);
  }
  return !shared_.empty();
}

void Loans::map(const SharedRef& loan) {
  const File file(stream_.take_descriptor());
  if (regions_.size() >= 2 * most_regions || !is_safe_to_map(file.descriptor(), loan.region_length)) return;
  void* data = mmap(nullptr, loan.region_length, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (data == MAP_FAILED) return;
  regions_[loan.region] = std::make_shared<Region>(data, loan.region_length);
  notes_.mapped.push_back(loan.region);
}

Buffer Loans::borrow(const Payload& payload, const std::shared_ptr<Allocator>& allocator) {
  const SharedRef& loan = *payload.loan;
  const auto fits = [&](std::size_t length) {
    return loan.offset <= length && payload.length <= length - loan.offset && loan.offset % size_of(payload.dtype) == 0;
  };
  if (payload.dtype == DType::boolean || payload.length == 0) refuse_loan();
  if (loan.echo_of != 0) {
    const Lent* lent = lent_.find(loan.echo_of);
    if (lent == nullptr || !fits(lent->tensor.size_bytes()) ||
        size_of(lent->tensor.dtype()) % size_of(payload.dtype) != 0)
      refuse_loan();
    const Buffer& buffer = TensorAccess::buffer(lent->tensor);
    return payload.length == buffer.size() ? buffer : buffer.view(loan.offset, payload.length);
  }

  if (loan.region_length != 0) map(loan);
  const auto region = regions_.find(loan.region);
  if (region == regions_.end()) {
    notes_.wanted.push_back(payload.tag);
    return {};
  }
  if (!fits(region->second->length)) refuse_loan();
  auto borrowed = std::allocate_shared<Borrowed>(Recycled<Borrowed>());
  borrowed->data = region->second->data + loan.offset;
  borrowed->length = payload.length;
  borrowed->region = region->second;
  borrowed->returns = returns_;
  borrowed->tag = payload.tag;
  return Buffer::on_loan(std::move(borrowed), allocator);
}

void Loans::on_notes(const LoanNotes& notes, const std::function<void(Tensor, std::uint32_t)>& copy) {
  for (const std::uint64_t region : notes.mapped) resolve_region(region, true);
  for (const std::uint64_t region : notes.forgotten) regions_.erase(region);
  for (const std::uint64_t tag : notes.returned) {
    const Lent lent = lent_.take(tag & ~LoanNotes::still_read);
    if (lent.tensor && (tag & LoanNotes::still_read) != 0) TensorAccess::buffer(lent.tensor).pages()->exposed = true;
  }
  for (const std::uint64_t tag : notes.wanted) {
    Lent lent = lent_.take(tag);
    if (!lent.tensor) continue;
    resolve_region(lent.region, false);
    copies_left_ = 1024;
    copy(std::move(lent.tensor), static_cast<std::uint32_t>(tag));
  }
}

bool Loans::has_notes_or_returns() const noexcept {
  return returns_->any.load(std::memory_order_relaxed) || has_notes();
}

std::optional<LoanNotes> Loans::take_notes() {
  if (returns_->any.load(std::memory_order_relaxed)) {
    const std::lock_guard lock(returns_->mutex);
    returns_->any = false;
    notes_.returned = std::exchange(returns_->tags, {});
  }
  if (notes_.returned.empty() && !has_notes()) return std::nullopt;
  return std::exchange(notes_, {});
}

std::size_t Loans::lent_bytes() const noexcept {
  std::size_t bytes = 0;
  lent_.for_each([&](std::uint64_t /*tag*/, const Lent& lent) { bytes += lent.tensor.size_bytes(); });
  return bytes;
}

void Loans::end() noexcept {
  lent_.for_each(
      [](std::uint64_t /*tag*/, const Lent& lent) { TensorAccess::buffer(lent.tensor).pages()->exposed = true; });
  lent_ = {};
  shared_.clear();
  shared_by_number_.clear();
  regions_.clear();
  unconfirmed_ = 0;
}

}  // namespace coterie::detail
