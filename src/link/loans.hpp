#pragma once

#include <coterie/memory/mapping.hpp>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/id_map.hpp"
#include "transport/transport.hpp"
#include "wire/codec.hpp"

namespace coterie::detail {

/// The tensors that cross one link by reference, in both directions. The lender keeps a tensor until it is returned, so
/// nobody writes to it meanwhile; the borrower maps its pages once, to read, and keeps them mapped for the next time.
/// It is used on the link's strand.
class Loans {
 public:
  /// `on_returning` asks for `take_notes` to be called. It is called from any thread, and must only post.
  Loans(Stream& stream, std::function<void()> on_returning);
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() { end(); }

  /// Nothing if the tensor has to be copied.
  std::optional<SharedRef> lend(const Tensor& tensor, std::uint32_t tag);
  /// Empty if the pages cannot be mapped: the lender is then asked for the bytes. Throws `data_loss` for a loan that
  /// makes no sense, and `resource_exhausted` past the allocator's budget.
  Buffer borrow(const Payload& payload, const std::shared_ptr<Allocator>& allocator);

  /// Calls `copy(tensor, tag)` for each tensor whose bytes are wanted after all.
  void on_notes(const LoanNotes& notes, const std::function<void(Tensor, std::uint32_t)>& copy);
  /// What the peer has yet to hear, if there is anything.
  std::optional<LoanNotes> take_notes();
  bool has_anything_to_say() const noexcept;
  /// Of those, what arises without a call of `on_returning`.
  bool has_notes() const noexcept {
    return !notes_.wanted.empty() || !notes_.mapped.empty() || !notes_.forgotten.empty();
  }
  /// Notes the pages that this process has unmapped, so that the peer does too. True while it has any mapped.
  bool sweep();
  /// Whether the peer may still ask for the bytes of a tensor.
  bool has_unconfirmed() const noexcept { return unconfirmed_ != 0; }
  /// Nothing will be returned any more.
  void end() noexcept;

 private:
  struct Returns;
  struct Region;
  struct Borrowed;

  struct Known {
    std::weak_ptr<const Mapping> mapping;
    std::uint64_t number = 0;
    bool confirmed = false;
  };

  struct Lent {
    Tensor tensor;
    std::uint64_t region = 0;
  };

  std::optional<SharedRef> introduce(const Mapping& mapping);
  void settle(std::uint64_t region, bool mapped);
  void map(const SharedRef& loan);

  Stream& stream_;
  const std::shared_ptr<Returns> returns_;
  LoanNotes notes_;

  std::map<const Mapping*, Known> known_;
  std::map<std::uint64_t, const Mapping*> numbered_;
  std::uint64_t last_number_ = 0;
  std::size_t unconfirmed_ = 0;
  /// After the peer could not map something, this many tensors in new pages are copied.
  std::size_t skipping_ = 0;
  IdMap<Lent> lent_;

  std::map<std::uint64_t, std::shared_ptr<Region>> regions_;
};

}  // namespace coterie::detail
