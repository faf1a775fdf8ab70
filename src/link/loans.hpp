#pragma once

#include <coterie/memory/mapping.hpp>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/id_map.hpp"
#include "transport/transport.hpp"
#include "wire/data_codec.hpp"

namespace coterie::detail {

/// The tensors that cross one link by reference, in both directions. The lender keeps a tensor until it is returned, so
/// nobody writes to it meanwhile; the borrower maps its pages once, to read, and keeps them mapped for the next time.
/// It is used on the link's strand.
class Loans {
 public:
  /// `on_returning` is called, on any thread, when a borrowed tensor is dropped. It must only post a call of
  /// `take_notes`.
  Loans(Stream& stream, std::function<void()> on_returning);
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() { end(); }

  /// Returns nothing if the tensor cannot be shared, and must be copied.
  std::optional<SharedRef> lend(const Tensor& tensor, std::uint32_t tag);
  /// Returns an empty buffer if the pages cannot be mapped: the lender is then asked for the bytes. Throws `data_loss`
  /// for a loan that is invalid, and `resource_exhausted` past the allocator's budget.
  Buffer borrow(const Payload& payload, const std::shared_ptr<Allocator>& allocator);

  /// Calls `copy(tensor, tag)` for each tensor whose bytes are wanted after all.
  void on_notes(const LoanNotes& notes, const std::function<void(Tensor, std::uint32_t)>& copy);
  /// Takes the notes to send to the peer, if there are any.
  std::optional<LoanNotes> take_notes();
  bool has_notes_or_returns() const noexcept;
  /// Whether there are notes other than `returned`. `on_returning` is not called for these.
  bool has_notes() const noexcept {
    return !notes_.wanted.empty() || !notes_.mapped.empty() || !notes_.forgotten.empty();
  }
  /// Adds the regions that this process has unmapped to `forgotten`. Returns whether any region is still shared.
  bool sweep();
  /// Whether the peer may still ask for the bytes of a tensor.
  bool has_unconfirmed() const noexcept { return unconfirmed_ != 0; }
  std::size_t lent_bytes() const noexcept;
  /// Marks the lent pages as `exposed`, so that they are never written again: the peer can no longer return them.
  void end() noexcept;

 private:
  struct Returns;
  struct Region;
  struct Borrowed;

  struct SharedRegion {
    std::weak_ptr<const Mapping> mapping;
    std::uint64_t number = 0;
    bool confirmed = false;
  };

  struct Lent {
    Tensor tensor;
    std::uint64_t region = 0;
  };

  std::optional<SharedRef> share_region(const Mapping& mapping);
  void resolve_region(std::uint64_t region, bool mapped);
  void map(const SharedRef& loan);

  Stream& stream_;
  const std::shared_ptr<Returns> returns_;
  LoanNotes notes_;

  std::map<const Mapping*, SharedRegion> shared_;
  std::map<std::uint64_t, const Mapping*> shared_by_number_;
  std::uint64_t last_number_ = 0;
  std::size_t unconfirmed_ = 0;
  /// After the peer failed to map a region, this many more tensors in new regions are copied instead of lent.
  std::size_t copies_left_ = 0;
  IdMap<Lent> lent_;

  std::map<std::uint64_t, std::shared_ptr<Region>> regions_;
};

}  // namespace coterie::detail
