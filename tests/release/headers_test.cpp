// Every header of release 0.2.0 that declares a public name, by its path in that release. Each comes before the headers
// that include it, and its names follow at once, so that no later header can stand in for it. Never remove a line.

// clang-format off
#include <coterie/base/job.hpp>
namespace released { using coterie::Job, coterie::Compute; }
#include <coterie/base/log.hpp>
namespace released { using coterie::LogLevel, coterie::LogSink; }
#include <coterie/base/metrics.hpp>
namespace released { using coterie::Metric, coterie::MetricSink; }
#include <coterie/base/version.hpp>
namespace released { using coterie::version; }
#include <coterie/cluster/limits.hpp>
namespace released { using coterie::Limits; }
#include <coterie/cluster/quotas.hpp>
namespace released { using coterie::Quotas; }
#include <coterie/cluster/stats.hpp>
namespace released { using coterie::Stats; }
#include <coterie/cluster/tls.hpp>
namespace released { using coterie::TlsOptions; }
#include <coterie/cluster/transport.hpp>
namespace released { using coterie::Transport, coterie::parse_transport; }
#include <coterie/step/resources.hpp>
namespace released { using coterie::Lifetime; }
#include <coterie/tensor/device_memory.hpp>
namespace released { using coterie::DeviceMemory; }
#include <coterie/tensor/half.hpp>
namespace released { using coterie::Float16, coterie::BFloat16; }
#include <coterie/base/asio.hpp>
namespace released { using coterie::Async; }
#include <coterie/base/error.hpp>
namespace released { using coterie::Code, coterie::Error; }
#include <coterie/tensor/dtype.hpp>
namespace released { using coterie::DType, coterie::size_of, coterie::parse_dtype; }
#include <coterie/base/clock.hpp>
namespace released { using coterie::Duration; }
#include <coterie/base/result.hpp>
namespace released { using coterie::Result; }
#include <coterie/base/scope.hpp>
namespace released { using coterie::Scope; }
#include <coterie/cluster/device_name.hpp>
namespace released { using coterie::DeviceName; }
#include <coterie/cluster/step_id.hpp>
namespace released { using coterie::StepId; }
#include <coterie/collective/reduce.hpp>
namespace released { using coterie::Reduce; }
#include <coterie/cluster/cluster_spec.hpp>
namespace released { using coterie::ClusterSpec, coterie::TfConfig, coterie::SpecReader; }
#include <coterie/cluster/event.hpp>
namespace released { using coterie::Event; }
#include <coterie/tensor/shape.hpp>
namespace released { using coterie::Shape; }
#include <coterie/session/step_sequence.hpp>
namespace released { using coterie::StepSequence; }
#include <coterie/base/async.hpp>
namespace released { using coterie::sleep, coterie::within, coterie::all; }
#include <coterie/client/timeline.hpp>
namespace released { using coterie::TracingOptions, coterie::Timeline; }
#include <coterie/tensor/attribute.hpp>
namespace released { using coterie::AttributeValue, coterie::Attribute, coterie::attr; }
#include <coterie/base/awaiter.hpp>
namespace released { using coterie::Resume, coterie::Awaiter; }
#include <coterie/base/runtime.hpp>
namespace released { using coterie::sync_wait, coterie::Runtime; }
#include <coterie/cluster/status.hpp>
namespace released { using coterie::LinkStatus, coterie::Wait, coterie::TaskStatus; }
#include <coterie/tensor/tensor.hpp>
namespace released { using coterie::Order, coterie::Tensor; }
#include <coterie/base/callback.hpp>
namespace released { using coterie::Callback, coterie::from_callback; }
#if __has_include(<dlpack/dlpack.h>)
#include <coterie/dlpack.hpp>
namespace released { using coterie::from_dlpack; }
#endif
#include <coterie/tensor/npy.hpp>
namespace released { using coterie::NpyOptions, coterie::load_npy, coterie::save_npy; }
#include <coterie/xtensor.hpp>
namespace released { using coterie::from_xtensor, coterie::as_xtensor; }
#include <coterie/client/handle.hpp>
namespace released { using coterie::Handle, coterie::After, coterie::after; }
#include <coterie/client/status.hpp>
namespace released { using coterie::StatusOptions, coterie::cluster_status; }
#include <coterie/format.hpp>
static_assert(std::is_default_constructible_v<fmt::formatter<coterie::Tensor>>);
#include <coterie/step/message.hpp>
namespace released { using coterie::Message; }
#include <coterie/step/rendezvous.hpp>
namespace released { using coterie::Rendezvous; }
#include <coterie/collective/group.hpp>
namespace released { using coterie::Group; }
#include <coterie/kernel/call.hpp>
namespace released { using coterie::Call; }
#include <coterie/client/device.hpp>
namespace released { using coterie::Locality, coterie::Device; }
#include <coterie/client/ops.hpp>
namespace released { using coterie::ops::fill, coterie::ops::matmul, coterie::ops::softmax; }
#include <coterie/client/variable.hpp>
namespace released { using coterie::Variable; }
#include <coterie/client/step.hpp>
namespace released { using coterie::Step; }
#include <coterie/client/function.hpp>
namespace released { using coterie::Function; }
#include <coterie/session/session.hpp>
namespace released { using coterie::RegroupOptions, coterie::Session; }
#include <coterie/step/mailbox.hpp>
namespace released { using coterie::MailboxCapacity, coterie::Mailbox; }
#include <coterie/client/collectives.hpp>
namespace released { using coterie::ops::all_reduce, coterie::ops::broadcast, coterie::ops::all_gather; }
#include <coterie/kernel/registry.hpp>
namespace released { using coterie::KernelOptions, coterie::Registry; }
#include <coterie/exec/device_options.hpp>
namespace released { using coterie::DeviceOptions; }
#include <coterie/kernel/file_ops.hpp>
namespace released { using coterie::add_file_ops; }
#include <coterie/server/worker_main.hpp>
namespace released { using coterie::worker_main; }
#include <coterie/client/context_options.hpp>
namespace released { using coterie::Placement, coterie::Mode, coterie::ContextOptions; }
#include <coterie/server/server_options.hpp>
namespace released { using coterie::ServerOptions; }
#include <coterie/server/server.hpp>
namespace released { using coterie::Server; }
#include <coterie/client/context.hpp>
namespace released { using coterie::Context; }
#include <coterie/coterie.hpp>
// clang-format on

int main() { return released::version().empty() ? 1 : 0; }
