#pragma once

#include <coterie/cluster/stats.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cluster/status_builder.hpp"
#include "dataflow/device_set.hpp"
#include "dataflow/node.hpp"
#include "dataflow/recorder.hpp"
#include "rendezvous/channel_table.hpp"
#include "rendezvous/transfers.hpp"

namespace coterie::detail {

/// Runs a client's instructions as a dataflow: each as soon as its operands exist, and a failure reaches only what
/// depends on it. Small standard kernels run here, on the strand, and the rest on their device's threads.
class Executor : public std::enable_shared_from_this<Executor> {
 public:
  class Host : public MessageSink {
   public:
    /// Null unless the member is lost or gone.
    virtual FailurePtr failure_of(MemberId member) = 0;
    virtual void on_reset(MemberId member, std::uint64_t generation, const std::string& reason) = 0;
    /// A kernel has ended on another thread, so there may be more to `run`, and to report.
    virtual void on_progress() = 0;

   protected:
    ~Host() = default;
  };

  /// `host` and `transfers` are used until `close`.
  Executor(MemberId self, const DeviceName& task, std::shared_ptr<const DeviceSet> device_set,
           std::shared_ptr<Strand> strand, std::shared_ptr<ChannelTable> channels, Transfers& transfers, Host& host);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() { close(); }

  /// Throws `data_loss`, or `resource_exhausted` past a quota, for what no client of ours would send.
  void install(Batch batch);
  /// Runs what is ready, for about 100 µs at most. True if it stopped early.
  bool run();
  /// The step's waiting and later ops fail, and its running kernels are asked to stop.
  void cancel(StepId step);
  /// Drops everything, and asks running kernels to stop. Transfers must have been failed first.
  void close() noexcept;

  /// Moves what the client has yet to hear into `report`.
  void fill(Report& report);
  bool has_news() const noexcept { return !failures_.empty() || !barriers_.empty(); }
  std::uint64_t ended() const noexcept { return ended_; }
  std::int64_t drained() const noexcept { return static_cast<std::int64_t>(from_client_ - table_.backlog_bytes()); }
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;
  Recorder& recorder() noexcept { return recorder_; }
  Tracing::Reply trace(const Tracing& request);

 private:
  // Building the graph: install.cpp.
  void call(const Instruction& instruction, std::span<const Id> arguments);
  void check(const Instruction& instruction) const;
  std::size_t count_results(const Instruction& instruction) const noexcept;
  Node* add_node(const Instruction& instruction, SharedAttributes attributes);
  static void add_operand(Node* node, Slot* operand);
  void activate(Node* node);
  StepRun& step_run(StepId step);
  void drop_locals() noexcept;
  FailurePtr refusal_of_handles(Id first, std::size_t count);

  // Running it: executor.cpp.
  void make_ready(Node* node) noexcept;
  void advance(Node* node);
  void run_op(Node* node);
  void launch(Node* node, bool small);
  void copy(Node* node, std::shared_ptr<const Op> op, std::shared_ptr<const DeviceContext> device_context,
            Tensor tensor);
  Launch::Done report_for(Node* node, std::shared_ptr<const Stopwatch> stopwatch = {});
  void on_kernel_ended(Node* node, std::span<Tensor> outputs, const std::optional<Error>& error);
  void send(Node* node);
  void deliver(Node* node, Outcome outcome);
  void receive(Node* node);
  void reset(Node* node);
  void abandon(std::span<Node* const> nodes);
  void end_step(StepId step);
  void fail_here(Node* node, const Error& error);
  void finish(Node* node, std::span<Tensor> outputs, const FailurePtr& failure);
  void leave_step(Node* node) noexcept;
  void give_up_turn(Node* node);
  void destroy(Node* node) noexcept;

  // For metrics and tracing: oversight.cpp.
  bool observed() const noexcept { return meters_ != nullptr || recorder_.on(); }
  void note(const Node& node, Instant start, Instant end, std::span<const Tensor> outputs, bool failed);

  const MemberId self_;
  const std::string task_;
  const std::shared_ptr<const DeviceSet> device_set_;
  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<ChannelTable> channels_;
  const std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  std::vector<std::shared_ptr<DeviceContext>> device_contexts_;
  Transfers& transfers_;
  Host& host_;
  Meters* const meters_;
  Recorder recorder_;
  Instant arrival_;  // of the batch being installed
  Instant lap_;      // while it is observed: when the last node ended

  HandleTable table_;
  IdMap<std::shared_ptr<const Routine>> parts_;
  Pool<Node> pool_;
  Chain<Node, &Node::in_session> nodes_;  // in the order of their arrival
  std::map<StepId, StepRun> steps_;
  IdMap<Chain<Node, &Node::in_turn>> turns_;  // for each variable, its ops in the order of their arrival
  Node* first_ready_ = nullptr;
  Node* last_ready_ = nullptr;
  std::vector<Slot*> locals_;   // of the call being installed
  std::vector<Tensor> inputs_;  // of the op being run
  std::vector<Tensor> outputs_;
  std::vector<Tensor> registers_;
  bool closed_ = false;
  // Of the batch being installed: whether its latest result was refused a name, and how many names it gives up.
  bool refusing_ = false;
  std::size_t releasing_ = 0;

  std::uint64_t batches_ = 0;
  std::uint64_t installed_ = 0;
  std::uint64_t ended_ = 0;
  std::uint64_t from_client_ = 0;
  std::vector<FailurePtr> failures_;
  std::vector<Id> barriers_;
};

}  // namespace coterie::detail
