#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// The one place that includes Asio's core, so that its version differences stay here.

#include <coterie/base/compiler.hpp>

#include <coroutine>
#include <utility>  // Asio 1.22 uses std::exchange without including it.

#include <asio/version.hpp>

// The build generates asio_version.hpp, so a bare checkout has none.
#if __has_include(<coterie/base/asio_version.hpp>)
#include <coterie/base/asio_version.hpp>
#endif

// Asio 1.22 does not detect coroutines on Clang with libstdc++. The build exports both macros too, for programs that
// include Asio before Coterie.
#if ASIO_VERSION < 102400
#ifndef ASIO_HAS_CO_AWAIT
#define ASIO_HAS_CO_AWAIT 1
#endif
#ifndef ASIO_HAS_STD_COROUTINE
#define ASIO_HAS_STD_COROUTINE 1
#endif
#endif

#include <asio/any_io_executor.hpp>
#include <asio/awaitable.hpp>
#include <asio/bind_cancellation_slot.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/co_spawn.hpp>
#include <asio/dispatch.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/strand.hpp>
#include <asio/this_coro.hpp>
#include <asio/use_awaitable.hpp>

namespace coterie {

/// The return type of every call that waits. An `Async` is lazy: nothing happens until it is awaited.
template <class T = void>
using Async = asio::awaitable<T>;

}  // namespace coterie
