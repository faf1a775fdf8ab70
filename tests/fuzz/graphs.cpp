// Programs and function graphs, run by a real session with the standard ops and a memory budget.
//
// An input that starts with a zero byte is frames. Few mutations of those are programs that get far, so any other input
// is read as the choices of a client that is mostly right, and its messages become frames first.

#include <coterie/rendezvous/rendezvous.hpp>

#include <array>
#include <bit>
#include <limits>
#include <random>

#include "cluster/status_builder.hpp"
#include "fuzz/framing.hpp"
#include "fuzz/still_loop.hpp"
#include "fuzz/target.hpp"
#include "session/session_core.hpp"

namespace fuzz {
namespace {

using namespace coterie;
using namespace coterie::detail;
using Kind = Instruction::Kind;

constexpr std::size_t memory_budget = 256U << 10U;
constexpr std::string_view own_task = "/job:client/replica:0/task:0";

Async<> send_to_self(Call& call, Tensor tensor) {
  co_await call.rendezvous().send(own_task, call.attr<std::string>("name"), std::move(tensor));
}

Async<Tensor> receive_from_self(Call& call) {
  co_return co_await call.rendezvous().recv(own_task, call.attr<std::string>("name"));
}

constexpr Procedure<Tensor(Tensor)> echo{"echo"};

/// The ops that open files are not among them.
const Registry& graph_ops() {
  static const Registry ops = Registry::standard()
                                  .add("Send", send_to_self)
                                  .add("Recv", receive_from_self)
                                  .add("Twice", [](const Tensor& tensor) { return std::tuple(tensor, tensor); })
                                  .add("Throw", [] { throw std::runtime_error("as it should"); })
                                  .add(echo, [](Tensor tensor) { return tensor; });
  return ops;
}

/// Makes messages, and takes each decision from the next byte.
class Composer {
 public:
  Composer(std::string_view choices, const std::vector<std::shared_ptr<const Op>>& ops)
      : choices_(choices), ops_(ops) {}

  std::string frames() {
    std::string bytes;
    while (!choices_.empty()) {
      const unsigned what = below(16);
      if (what == 0) bytes += frames_of(Cancel{step()});
      if (what == 2) bytes += frames_of(Withdraw{names_.next - below(4), below(2) == 0});
      if (what == 1) bytes += frames_of(Abort{step(), failure()});
      if (what == 2 && rarely()) bytes += frames_of(Acks{{below(4)}, {below(4)}, below(2) == 0});
      if (what == 3 && rarely())
        bytes += frames_of(Value{Value::Stage(below(4)), 0, below(4), {step(), 0, name()}, outcome()});
      if (what > 3) bytes += frames_of(batch());
      for (const auto& [id, tensor] : std::exchange(encoded_, {}))
        bytes += frames_of(Value{.transfer = id, .outcome = {tensor}});
      while (!awaited_.empty() && below(8) != 7) {
        bytes += frames_of(Value{.transfer = awaited_.back(), .outcome = outcome()});
        awaited_.pop_back();
      }
    }
    return bytes;
  }

 private:
  /// What the instructions of a batch, or of a part, can refer to.
  struct Names {
    std::vector<Id> known{};
    Id next = 0;
  };

  struct Function {
    Id id = 0;
    Id span = 0;
    std::vector<Id> exports{};
    std::vector<Id> receives{};
  };

  static constexpr Id part_span = 64;
  static constexpr std::uint16_t part_arguments = 2;

  unsigned below(std::size_t limit) {
    if (choices_.empty()) return 0;
    const auto byte = static_cast<unsigned char>(choices_[0]);
    choices_.remove_prefix(1);
    return static_cast<unsigned>(byte % limit);
  }
  bool rarely() { return below(256) > 252; }

  /// Small, as a rule, and otherwise next to a power of two.
  std::int64_t integer() {
    const unsigned choice = below(256);
    if (choice < 208) return choice % 5;
    if (choice < 232) return -1 - static_cast<int>(choice % 3);
    const std::uint64_t power = std::uint64_t{1} << below(64);
    return std::bit_cast<std::int64_t>(power + (choice % 3) - 1);
  }
  template <class T>
  T or_wrong(T right) {
    return rarely() ? static_cast<T>(integer()) : right;
  }

  double real() {
    using Limits = std::numeric_limits<double>;
    constexpr std::array odd{Limits::quiet_NaN(), Limits::infinity(), Limits::lowest(), Limits::denorm_min(), 0.5};
    const unsigned choice = below(2 * odd.size());
    return choice < odd.size() ? odd[choice] : static_cast<double>(integer());
  }
  std::vector<std::int64_t> integers() {
    std::vector<std::int64_t> list(rarely() ? below(40) : below(4));
    for (std::int64_t& number : list) number = integer();
    return list;
  }
  DType dtype() { return below(2) == 0 ? DType::f32 : static_cast<DType>(below(dtype_count)); }
  StepId step() { return or_wrong<StepId>(1 + below(3)); }
  std::string name() { return {static_cast<char>('a' + below(2))}; }
  static FailurePtr failure() { return make_failure(Error(Code::unknown, "it failed")); }

  Outcome outcome() {
    if (rarely()) return {.failure = below(2) == 0 ? failure() : nullptr};
    const DType type = dtype();
    Shape shape;
    try {
      for (const std::int64_t extent : integers()) shape.push_back(extent);
    } catch (const Error&) {
      shape = {2, 2};
    }
    if (shape.elements() > 2048) shape = {3};
    Tensor tensor = Tensor::zeros(type, shape);
    const std::span<std::byte> bytes = tensor.mutable_bytes();
    for (unsigned left = bytes.empty() ? 0 : below(4); left > 0; --left)
      bytes[below(bytes.size())] = std::byte(below(256));
    return {std::move(tensor)};
  }

  AttributeValue value_for(std::string_view key) {
    if (rarely()) key = std::array{"name", "dtype", "shape", "flat", "value", "reals", "large"}[below(7)];
    if (key == "name" || key == "collective") return name();
    if (key == "dtype") return or_wrong(dtype());
    if (key == "shape" || key == "perm" || key == "begin" || key == "size") return integers();
    if (key == "flat" || key == "numbers") return below(2) == 0;
    if (key == "reals") return std::vector{real(), real()};
    if (key == "large") return std::bit_cast<std::uint64_t>(integer());
    if (key == "axis" && below(4) == 3) return integers();
    if ((key == "value" || key == "start" || key == "limit" || key == "delta") && below(2) == 1) return real();
    return integer();
  }

  void add_operands(Program& program, const Names& names, std::size_t count) {
    for (; count > 0; --count) {
      const std::size_t size = names.known.size();
      program.operands.push_back(or_wrong(size == 0 ? 0 : names.known[size - 1 - below(size)]));
    }
  }

  void add_op(Program& program, Names& names) {
    static const Strings usual{"name", "lifetime", "collective", "numbers", "flat", "index", "parts", "reduce"};
    const std::uint32_t number = below(ops_.size());
    const Op& op = *ops_[number];
    Instruction run{.device = or_wrong<std::uint16_t>(below(2)), .op = or_wrong(number), .id = or_wrong(names.next)};
    run.inputs = or_wrong<std::uint16_t>(op.min_inputs + below(1 + std::min(op.max_inputs - op.min_inputs, 3U)));
    const unsigned extras = below(16);
    run.predecessors = extras == 15 ? 1 : 0;
    run.amount = extras == 14 || extras == 13 ? 1 + (below(2) * shared_turn_bit) : 0;
    run.step = extras > 8 && extras < 14 ? step() : 0;
    run.inputs %= 32;
    add_operands(program, names, run.inputs + run.predecessors);
    for (const std::string& key : op.attributes.value_or(usual)) {
      if (below(8) == 7) continue;
      program.attributes.push_back({key, value_for(key)});
      ++run.attributes;
    }
    program.instructions.push_back(run);
    for (unsigned i = 0; i < std::max(op.outputs, 1U); ++i) names.known.push_back(names.next++);
  }

  /// A receive and, unless its value is to come in a message of its own, the send that feeds it.
  void add_transfer(Program& program, Names& names, std::vector<Id>& awaited) {
    const Id id = or_wrong(names.next++);
    if (!names.known.empty() && below(4) == 3) {
      program.instructions.push_back(send_instruction(or_wrong<MemberId>(0), id, below(4) != 3));
      add_operands(program, names, 1);
    } else {
      awaited.push_back(id);
    }
    program.instructions.push_back(
        {.kind = Kind::receive, .peer = or_wrong<MemberId>(0), .id = id, .amount = or_wrong<Id>(0)});
    names.known.push_back(id);
  }

  std::shared_ptr<const Part> part() {
    Part part{.id = or_wrong(names_.next++), .span = or_wrong(part_span)};
    Names locals{{part.span, part.span + 1}};
    Function function{part.id, part.span};
    for (unsigned left = 1 + below(10); left > 0; --left) {
      if (below(8) == 7) {
        add_transfer(part.program, locals, function.receives);
      } else {
        add_op(part.program, locals);
      }
    }
    part.exports = {or_wrong(locals.known.back())};
    if (below(4) == 3) part.exports.push_back(below(locals.next));
    function.exports = part.exports;
    functions_.push_back(std::move(function));
    return std::make_shared<const Part>(std::move(part));
  }

  void add_call(Program& program) {
    const Function& function = functions_[below(functions_.size())];
    const Instruction call{.kind = Kind::call,
                           .inputs = static_cast<std::uint16_t>(or_wrong(part_arguments) % 32),
                           .id = or_wrong(names_.next),
                           .step = below(4) == 3 ? step() : 0,
                           .amount = function.id};
    program.instructions.push_back(call);
    add_operands(program, names_, call.inputs);
    for (const Id id : function.exports) names_.known.push_back(call.id + id);
    for (const Id id : function.receives) awaited_.push_back(call.id + id);
    names_.next += part_span;
  }

  void add_invoke(Batch& batch) {
    Encoder out({});
    out.begin_list(1);
    out.put_reference(Reference::operand, or_wrong<std::uint8_t>(0));
    const Id arguments = names_.next++;
    encoded_.emplace_back(arguments, out.finish());
    batch.program.instructions.push_back({.kind = Kind::receive, .id = arguments});
    const auto procedure = std::ranges::find(ops_, echo.name(), &Op::name);
    batch.program.instructions.push_back({.kind = Kind::invoke,
                                          .inputs = 2,
                                          .op = or_wrong(static_cast<std::uint32_t>(procedure - ops_.begin())),
                                          .id = or_wrong(names_.next++),
                                          .step = below(4) == 3 ? step() : 0,
                                          .amount = below(2)});
    batch.program.operands.push_back(arguments);
    add_operands(batch.program, names_, 1);
    if (!rarely()) batch.calls.push_back({arguments, 1, below(2) == 0, or_wrong<std::uint64_t>(0)});
  }

  void add_marker(Program& program) {
    const Kind kind = std::array{Kind::barrier, Kind::drain_step, Kind::end_step, Kind::reset}[below(4)];
    const bool of_step = kind == Kind::drain_step || kind == Kind::end_step;
    program.instructions.push_back(
        {.kind = kind, .peer = below(3), .id = names_.next++, .step = of_step ? step() : or_wrong<StepId>(0)});
  }

  Batch batch() {
    Batch batch;
    if (below(3) == 2) batch.parts.push_back(part());
    for (unsigned left = 1 + below(6); left > 0; --left) {
      const unsigned what = below(16);
      if (what < 4 || names_.known.empty()) {
        add_transfer(batch.program, names_, awaited_);
      } else if (what < 8 && !functions_.empty()) {
        add_call(batch.program);
      } else if (what < 10) {
        add_marker(batch.program);
      } else {
        add_op(batch.program, names_);
      }
      if (what == 15) add_invoke(batch);
    }
    for (unsigned left = below(3); left > 0 && !names_.known.empty(); --left) {
      const auto released = names_.known.begin() + below(names_.known.size());
      batch.releases.push_back(*released);
      names_.known.erase(released);
    }
    if (!functions_.empty() && below(8) == 7) {
      batch.releases.push_back(functions_.back().id);
      functions_.pop_back();
    }
    return batch;
  }

  std::string_view choices_;
  const std::vector<std::shared_ptr<const Op>>& ops_;
  Names names_{.next = 1};
  std::vector<Function> functions_;
  std::vector<Id> awaited_;
  std::vector<std::pair<Id, Tensor>> encoded_;
};

std::shared_ptr<const DeviceSet> equip(StillLoop& loop) {
  const Compute on_the_loop = [executor = loop.executor()](Job job) { asio::post(executor, std::move(job)); };
  const Quotas quotas{
      .tensor_bytes = memory_budget / 2, .batch_ops = 256, .function_ops = 64, .handles = 32, .trace_events = 16};
  return std::make_shared<const DeviceSet>(graph_ops(), 2, memory_budget, 1, on_the_loop, std::vector<DeviceOptions>(),
                                           quotas);
}

/// The session is a client's own, which runs batches as a worker's does but never dials. Returns how many instructions
/// ended.
std::uint64_t execute(std::string_view input) {
  std::uint64_t ended = 0;
  std::shared_ptr<Allocator> allocator;
  {
    StillLoop loop(0);
    const std::shared_ptr<const DeviceSet> device_set = equip(loop);
    allocator = device_set->allocator();
    const std::string frames =
        input.starts_with('\0') ? std::string(input.substr(1)) : Composer(input, device_set->ops()).frames();

    SessionCore::Setup setup;
    setup.strand = std::make_shared<Strand>(loop.executor());
    setup.device_set = device_set;
    setup.context = 1;
    setup.membership = std::make_shared<ContextMembership>(
        ContextSettings{}, client_member,
        std::make_shared<const View>(View{3, {{0, own_task, "", 2}, {2, "/job:w/replica:0/task:0", "", 1}}}), nullptr);
    setup.on_report = [&](MemberId /*from*/, const Report& report) {
      ended = report.ended;
      for (const FailurePtr& failure : report.failures) {
        const Error& error = failure->error;
        require(error.op().empty() || error.code() != Code::internal, "no kernel has a fault", error.what());
      }
    };
    setup.on_answer = [](MemberId /*from*/, const Answer& answer) {
      require(answer.declined || answer.outcome.failure || answer.outcome.tensor, "an answer says how its call ended");
    };
    const std::shared_ptr<Strand> strand = setup.strand;
    const std::shared_ptr<SessionCore> session = SessionCore::start(std::move(setup));

    if (input.size() % 4 == 0) session->trace({Tracing::Action::start, 100});

    const Error over(Code::aborted, "the input is over");
    std::size_t count = 0;
    std::vector<DataMessage> messages = messages_in(frames, allocator);
    for (DataMessage& message : messages) {
      strand->post([&] {
        try {
          session->send(client_member, std::move(message));
          session->turn();
        } catch (const Error& error) {
          require(error.code() == Code::data_loss || error.code() == Code::resource_exhausted,
                  "a refusal has a documented code", error.what());
          session->end(over);
        }
      });
      // The kernels of every other message are still to run when the next one comes.
      if (++count % 2 == 0) loop.settle();
    }
    loop.settle();
    StatusBuilder status(true);
    session->add_to(status);
    session->trace({Tracing::Action::collect});
    session->end(over);
    device_set->retire(over);
    loop.settle();
  }
  require(allocator->bytes_in_use() == 0, "a session that has ended holds no tensor");
  return ended;
}

void run_graphs(std::string_view input) { execute(input); }

Strings graph_seeds() {
  Strings seeds;
  std::minstd_rand random;  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same seeds every time
  std::uint64_t ended = 0;
  for (std::size_t i = 0; i < 64; ++i) {
    std::string& choices = seeds.emplace_back(40 + (4 * i), '\0');
    for (char& choice : choices) choice = static_cast<char>(1 + (random() % 252));
    ended += execute(choices);
  }
  require(ended > 2 * seeds.size(), "the seeds are programs that run");
  StillLoop loop(0);
  for (std::size_t i = 0; i < 8; ++i) seeds.push_back('\0' + Composer(seeds[i], equip(loop)->ops()).frames());

  // The sizes that a client announces may add up to anything.
  std::string announced(1, '\0');
  for (const Id id : {1U, 2U}) {
    announced += frames_of(Batch{.program = {{{.kind = Kind::receive, .id = id, .amount = (Id{1} << 63U) - 1}}}});
    announced += frames_of(Value{.transfer = id, .outcome = {Tensor::scalar(1)}});
  }
  seeds.push_back(announced);
  return seeds;
}

}  // namespace

Target graphs() { return {"graphs", run_graphs, graph_seeds, {"\xff", "\xfe\x1f", "\xfd\x3f"}}; }

}  // namespace fuzz
