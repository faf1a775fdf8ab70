// Whom TLS and the secret let in, what they tell those whom they refuse, and what they keep off the wire.

#include <cstring>
#include <map>

#include <openssl/ssl.h>

#include "authority.hpp"
#include "link/link.hpp"
#include "support/cluster.hpp"
#include "support/scratch.hpp"
#include "support/sockets.hpp"
#include "transport/credential_files.hpp"
#include "transport/shared_memory.hpp"

namespace {

using bench::Authority;
using co::detail::Credentials;
using co::detail::Link;
using co::detail::LinkHold;
using co::detail::LinkOptions;

constexpr std::size_t hello_size = 48;
constexpr const char* passphrase = "correct horse battery staple";

/// With no look at the dates, as if the certificate had run out after its task started.
LinkOptions using_tls(const co::TlsOptions& files) {
  return {.transport = co::Transport::tcp, .tls = std::make_shared<co::detail::CredentialFiles>(files, nullptr)};
}

co::Async<std::unique_ptr<co::detail::Listener>> listen_on_loopback() {
  co_return co_await co::detail::tcp_network()->listen({"127.0.0.1", 0}, false);
}

co::Async<> accept_link(std::unique_ptr<co::detail::Listener> listener, LinkOptions options) {
  std::unique_ptr<co::detail::Stream> stream = co_await listener->accept();
  co_await Link::accept(std::move(stream), std::move(options), {});
}

co::Async<> dial_link(std::string address, LinkOptions options) {
  co_await Link::dial(std::move(address), std::move(options));
}

/// How a handshake ended at both ends.
struct Meeting {
  Meeting(LinkOptions of_dialler, LinkOptions of_acceptor, const std::string& host = "127.0.0.1") {
    const Cluster c;
    auto listener = c.wait(listen_on_loopback());
    const std::string address = host + ":" + std::to_string(listener->address().port);
    Pending<> accepting = c.start(accept_link(std::move(listener), std::move(of_acceptor)));
    dialler = c.start(dial_link(address, std::move(of_dialler))).result();
    acceptor = accepting.result();
  }

  bool succeeded() const { return dialler && acceptor; }

  co::Result<> dialler, acceptor;
};

template <class... Parts>
void check_refused(const co::Result<>& result, const Parts&... parts) {
  REQUIRE_FALSE(result);
  check_error(result.error(), co::Code::unauthenticated, parts...);
}

/// Passes one connection on. It records what the dialler sends, and can change a byte of it.
class Tap {
 public:
  explicit Tap(std::string target) : thread_([this, target = std::move(target)] { relay(target); }) {}

  std::string address() const { return listener_.address(); }
  void flip(std::size_t place) { flipped_ = place; }
  std::string recording() const {
    const std::lock_guard lock(mutex_);
    return recording_;
  }

 private:
  void relay(const std::string& target) {
    if (!listener_.readable(patience)) return;
    const Socket near = listener_.accept();
    const Socket far = Socket::dial(target);
    const std::jthread back([&] {
      for (std::string bytes = far.read(); !bytes.empty() && near.write(bytes);) bytes = far.read();
      near.shut_down();
    });
    for (std::string bytes = near.read(); !bytes.empty(); bytes = near.read()) {
      std::unique_lock lock(mutex_);
      if (const std::size_t place = flipped_ - recording_.size(); place < bytes.size()) bytes[place] ^= 1;
      recording_ += bytes;
      lock.unlock();
      far.write(bytes);
    }
    far.shut_down(SHUT_WR);
  }

  const Socket listener_ = Socket::listen();
  std::atomic<std::size_t> flipped_{std::string::npos};
  mutable std::mutex mutex_;
  std::string recording_;
  std::jthread thread_;
};

constexpr std::string_view marker = "for no other eyes";

co::Tensor watermarked(std::size_t bytes) {
  co::Tensor tensor = co::Tensor::empty(co::DType::u8, {bytes});
  const std::span<std::uint8_t> values = tensor.mutable_values<std::uint8_t>();
  for (std::size_t i = 0; i < bytes; ++i) values[i] = static_cast<std::uint8_t>(marker[i % marker.size()]);
  return tensor;
}

bool shows(const Proxy& proxy, std::string_view text) { return proxy.transcript().find(text) != std::string::npos; }

co::Async<bool> attach_to(std::string address, LinkOptions options, co::detail::Attach request) {
  const LinkHold hold = co_await Link::dial(std::move(address), std::move(options));
  const co::detail::Attach::Reply reply = co_await hold.link()->call(request);
  co_return reply.accepted;
}

/// Lets a test know a context's id, which nothing shows.
class WatchedRandom final : public co::detail::Random {
 public:
  void fill(std::span<std::byte> bytes) override {
    real_->fill(bytes);
    std::uint64_t drawn = 0;
    if (bytes.size() != sizeof drawn) return;
    std::memcpy(&drawn, bytes.data(), sizeof drawn);
    const std::lock_guard lock(mutex_);
    by_alias_[co::detail::alias_of(drawn)] = drawn;
  }
  std::uint64_t context_called(std::uint64_t alias) {
    const std::lock_guard lock(mutex_);
    return by_alias_.at(alias);
  }

 private:
  std::shared_ptr<co::detail::Random> real_ = co::detail::system_random();
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> by_alias_;
};

std::string contents_of(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

TEST_CASE("TLS files that cannot serve are refused at the start, by name and cause", "[tls][auth]") {
  Authority authority;
  const Scratch scratch;
  const Cluster c;
  const co::TlsOptions good = authority.issue();
  const auto refused = [&](const co::TlsOptions& files, co::Code code, const auto&... parts) {
    const co::Error error = c.error_of(co::Server::start({.tls = files}));
    check_error(error, code, parts...);
    CHECK(error.message().find("PRIVATE") == std::string::npos);
    check_error(c.error_of(co::Context::connect({}, {.tls = files})), code, parts...);
  };
  const auto with = [&](std::string co::TlsOptions::* field, const std::string& value) {
    co::TlsOptions files = good;
    files.*field = value;
    return files;
  };
  constexpr co::Code invalid = co::Code::invalid_argument;

  refused({.certificate = good.certificate}, invalid, "no key and no authority");
  refused({.peer_name = "fleet"}, invalid, "no certificate");
  refused(with(&co::TlsOptions::peer_name, "a fleet"), invalid, "peer name 'a fleet'");
  for (const auto field : {&co::TlsOptions::certificate, &co::TlsOptions::key, &co::TlsOptions::authority}) {
    refused(with(field, scratch.path("absent")), co::Code::not_found, scratch.path("absent"), "No such file");
    refused(with(field, scratch.write("junk", "junk")), invalid, scratch.path("junk"), "in PEM form");
    refused(with(field, contents_of(good.key)), invalid, "a file's name, not its contents");
  }
  refused(with(&co::TlsOptions::certificate, good.key), invalid, good.key, "no certificate");
  const std::string whole = contents_of(good.authority);
  refused(with(&co::TlsOptions::authority, scratch.write("short", whole + whole.substr(0, 100))), invalid, "damaged");
  const std::string other_key = authority.issue().key;
  refused(with(&co::TlsOptions::key, other_key), invalid, other_key, "not the key", good.certificate);

  {
    const Credentials loaded(good);
    const co::detail::OpenSslPtr<BIO> file(BIO_new_file(scratch.path("locked").c_str(), "w"), BIO_free_all);
    std::string password = passphrase;
    REQUIRE(PEM_write_bio_PrivateKey(file.get(), SSL_CTX_get0_privatekey(loaded.context()), EVP_aes_128_cbc(), nullptr,
                                     0, nullptr, password.data()) == 1);
  }
  refused(with(&co::TlsOptions::key, scratch.path("locked")), invalid, scratch.path("locked"), "encrypted");

  const co::TlsOptions expired = authority.issue({.from = -48h, .until = -24h});
  refused(expired, co::Code::failed_precondition, expired.certificate, "has expired", "UTC");
  refused(authority.issue({.from = 24h}), co::Code::failed_precondition, "not yet valid");
}

TEST_CASE("A bad certificate is refused with the reason at both ends, whichever has it", "[tls][auth]") {
  Authority authority("ours");
  Authority foreign("theirs");
  Authority impostor("ours");
  const bool at_dialler = GENERATE(true, false);
  const auto refused = [&](co::TlsOptions bad, const auto&... parts) {
    co::TlsOptions good = authority.issue({.hosts = "DNS:fleet"});
    bad.authority = good.authority;
    bad.peer_name = good.peer_name = "fleet";
    const Meeting met(using_tls(at_dialler ? bad : good), using_tls(at_dialler ? good : bad));
    check_refused(at_dialler ? met.acceptor : met.dialler, "the peer's certificate 'CN=bad'", parts...);
    check_refused(at_dialler ? met.dialler : met.acceptor, "refused this side's certificate 'CN=bad'", parts...);
  };
  const bench::CertificateTerms fit{.subject = "bad", .hosts = "DNS:fleet"};

  refused(authority.issue({.subject = "bad", .hosts = fit.hosts, .from = -48h, .until = -24h}), "has expired", "UTC");
  refused(authority.issue({.subject = "bad", .hosts = fit.hosts, .from = 24h}), "not yet valid", "UTC");
  refused(foreign.issue(fit), "does not trust", "CN=theirs");
  refused(impostor.issue(fit), "does not trust");
  refused(authority.issue({.subject = "bad", .hosts = "DNS:other,IP:127.0.0.1"}), "wrong name", "other, 127.0.0.1");
  refused(authority.issue({.subject = "bad", .hosts = "DNS:a\x1b[2J"}), "wrong name", "a\\x1b[2J");
  refused(authority.issue({.subject = "bad", .hosts = fit.hosts, .usage = at_dialler ? "serverAuth" : "clientAuth"}),
          at_dialler ? "must allow clientAuth" : "must allow serverAuth");
}

TEST_CASE("A server's certificate must name the host that was dialled, and a client's need name none", "[tls]") {
  Authority authority;
  const LinkOptions client = using_tls(authority.issue({.hosts = "", .usage = "clientAuth"}));
  const LinkOptions by_address = using_tls(authority.issue());
  const LinkOptions by_name = using_tls(authority.issue({.hosts = "DNS:localhost"}));
  CHECK(Meeting(client, by_address).succeeded());
  CHECK(Meeting(client, by_name, "localhost").succeeded());
  check_refused(Meeting(client, by_name).dialler, "it is for localhost, not 127.0.0.1");
  check_refused(Meeting(client, by_address, "localhost").dialler, "it is for 127.0.0.1, not localhost");
  const LinkOptions by_subject = using_tls(authority.issue({.subject = "localhost", .hosts = ""}));
  check_refused(Meeting(client, by_subject, "localhost").dialler, "subjectAltName");

  co::TlsOptions shared = authority.issue({.hosts = "DNS:fleet"});
  shared.peer_name = "fleet";
  CHECK(Meeting(using_tls(shared), using_tls(shared)).succeeded());
}

TEST_CASE("Only the authorities in the file are trusted, be they roots or not", "[tls]") {
  Authority root("root");
  Authority branch("branch", &root);
  Authority next("next");
  const Scratch scratch;
  const auto trusting = [](co::TlsOptions files, const std::string& authorities) {
    files.authority = authorities;
    return using_tls(files);
  };
  CHECK(Meeting(trusting(branch.issue(), root.file()), using_tls(root.issue())).succeeded());
  CHECK(Meeting(using_tls(branch.issue()), using_tls(branch.issue())).succeeded());
  check_refused(Meeting(using_tls(root.issue()), using_tls(branch.issue())).acceptor, "does not trust", "CN=root");
  const std::string both = scratch.write("both", contents_of(root.file()) + contents_of(next.file()));
  CHECK(Meeting(trusting(root.issue(), both), trusting(next.issue(), both)).succeeded());

  // Where OpenSSL would look for the system's.
  setenv("SSL_CERT_FILE", next.file().c_str(), 1);
  check_refused(Meeting(trusting(next.issue(), both), using_tls(root.issue())).acceptor, "does not trust");
  unsetenv("SSL_CERT_FILE");
}

TEST_CASE("A dialler with no certificate, or with an older TLS, is refused", "[tls][auth]") {
  Authority authority;
  const LinkOptions odd = using_tls(authority.issue());
  // Its key is no RSA key, so it has nothing to offer.
  REQUIRE(SSL_CTX_set1_client_sigalgs_list(odd.tls->current()->context(), "rsa_pss_rsae_sha256") == 1);
  check_refused(Meeting(odd, using_tls(authority.issue())).acceptor, "no certificate");

  const LinkOptions old = using_tls(authority.issue());
  REQUIRE(SSL_CTX_set_min_proto_version(old.tls->current()->context(), TLS1_2_VERSION) == 1);
  REQUIRE(SSL_CTX_set_max_proto_version(old.tls->current()->context(), TLS1_2_VERSION) == 1);
  check_refused(Meeting(old, using_tls(authority.issue())).acceptor, "unsupported protocol");
}

TEST_CASE("Settings that differ never fall back, and a client does not wait for them to change", "[tls][auth]") {
  Authority authority;
  Authority foreign("theirs");
  co::TlsOptions stranger = foreign.issue();
  stranger.authority = authority.file();
  const auto refused = [](co::ServerOptions server, co::ContextOptions client, const char* thrown, const char* logged) {
    const Log log;
    Cluster c;
    server.log = log.sink();
    client.connect_timeout = 1h;
    c.spec.set("worker", 0, c.add_server(server).address());
    check_error(c.error_of(co::Context::connect(c.spec, client)), co::Code::unauthenticated, task(0), thrown);
    log.await(logged);
    CHECK(c.stats(0).contexts == 0);
  };
  const co::TlsOptions tls = authority.issue();
  refused({.tls = tls}, {}, "the peer uses TLS, and this side does not", "this side uses TLS, and the peer does not");
  refused({}, {.tls = tls}, "this side uses TLS, and the peer does not", "the peer uses TLS, and this side does not");
  refused({.tls = tls}, {.secret = passphrase}, "the peer uses TLS", "this side uses TLS");
  refused({.secret = passphrase, .tls = tls}, {.tls = tls}, "the peer has a shared secret", "the peer has none");
  refused({.secret = passphrase, .tls = tls}, {.secret = "wrong", .tls = tls}, "different shared", "different shared");
  refused({.tls = tls}, {.tls = stranger}, "does not trust, 'CN=theirs'", "does not trust, 'CN=theirs'");
  refused({.tls = authority.issue({.hosts = "DNS:other"})}, {.tls = tls}, "wrong name", "wrong name");
}

TEST_CASE("Links to a client and between workers show neither tensors nor the secret", "[tls][auth]") {
  Authority authority;
  const bool encrypted = GENERATE(true, false);
  const auto tls = [&] { return encrypted ? authority.issue() : co::TlsOptions(); };
  const Log log;
  std::list<Proxy> proxies;
  Cluster c;
  for (int i = 0; i < 2; ++i) {
    const co::Server server = c.add_server({.secret = passphrase, .log = log.sink(), .tls = tls()});
    c.spec.set("worker", i, proxies.emplace_back(server.address()).address());
  }
  c.connect({.secret = passphrase, .log = log.sink(), .tls = tls()});
  for (const std::size_t bytes : {100, 100'000}) {
    CHECK(c.fetch(c.worker(0).put(watermarked(bytes)).to(c.worker(1))) == watermarked(bytes));
  }
  CHECK(c.stats(0).links == 2);
  CHECK(c.stats(0).shared_memory_links == 0);
  c.wait(c.ctx.close());
  for (const Proxy& proxy : proxies) {
    CHECK(shows(proxy, marker) == !encrypted);
    CHECK(shows(proxy, "127.0.0.1") == !encrypted);  // the control plane carries the cluster
    CHECK_FALSE(shows(proxy, passphrase));
  }
  CHECK(log.count("context") > 0);
  CHECK(log.count(passphrase) + log.count(marker) == 0);
}

TEST_CASE("A link that is refused between two workers fails its transfers, with the reason", "[tls][auth]") {
  Authority authority;
  const Cluster c(2, {.tls = authority.issue()}, {.tls = authority.issue({.usage = "serverAuth"})});
  check_error(c.error_of(c.worker(0).put(number(1)).to(c.worker(1)).fetch()), co::Code::unavailable, "clientAuth");
  CHECK(c.fetch(c.worker(1).put(number(2))) == number(2));
}

TEST_CASE("Peers check each other's names, and hide what they send", "[tls][auth]") {
  Authority authority;
  const bool well_named = GENERATE(true, false);
  const std::array ports{Socket::reserve(), Socket::reserve()};
  const Proxy proxy(ports[1].address());
  Cluster c;
  c.spec.set("worker", 0, ports[0].address());
  c.spec.set("worker", 1, proxy.address());
  for (int i = 0; i < 2; ++i) {
    c.add_server({.listen = ports[i].address(),
                  .cluster = c.spec,
                  .task = task(i),
                  .connect_timeout = 1h,
                  .tls = authority.issue({.hosts = well_named ? "IP:127.0.0.1" : "IP:127.0.0.2"})});
  }
  const co::Rendezvous first = c.servers[0].session().rendezvous();
  if (!well_named) return check_error(c.error_of(first.recv(task(1), "x")), co::Code::unauthenticated, "wrong name");
  c.wait(first.send(task(1), "x", watermarked(100'000)));
  c.await_stats(1, [](const co::Stats& stats) { return stats.links == 1; });
  CHECK(c.wait(c.servers[1].session().rendezvous().recv(task(0), "x")) == watermarked(100'000));
  CHECK(proxy.transcript().size() > 100'000);
  CHECK_FALSE(shows(proxy, marker));
}

TEST_CASE("New links use certificates that were replaced, and files that do not fit are passed over", "[tls][auth]") {
  const Log log;
  bench::Authority old_authority;
  bench::Authority new_authority("another");
  const co::TlsOptions served = old_authority.issue();
  const co::TlsOptions old_client = old_authority.issue();
  const co::TlsOptions fresh = new_authority.issue();
  Cluster c(1, {.tls = old_client}, {.log = log.sink(), .tls = served});
  const auto replace = [](const std::string& file, const std::string& by) {
    std::filesystem::copy_file(by, file + ".new");
    std::filesystem::rename(file + ".new", file);
  };
  replace(served.certificate, fresh.certificate);
  c.wait(co::Context::connect(c.spec, {.tls = old_client}));
  CHECK(log.count("the earlier ones stay in use") == 1);

  replace(served.key, fresh.key);
  replace(served.authority, fresh.authority);
  c.wait(co::Context::connect(c.spec, {.tls = new_authority.issue()}));
  CHECK(log.count("new links use them") == 1);
  CHECK(c.fetch(c.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());
}

TEST_CASE("A recorded connection cannot be played again", "[tls][auth]") {
  Authority authority;
  const bool encrypted = GENERATE(true, false);
  const co::TlsOptions tls = encrypted ? authority.issue() : co::TlsOptions();
  const std::string secret = encrypted ? "" : passphrase;
  const Log log;
  Cluster c;
  const std::string address = c.add_server({.secret = secret, .log = log.sink(), .tls = tls}).address();
  const Tap tap(address);
  c.spec.set("worker", 0, tap.address());
  c.connect({.secret = secret, .transport = co::Transport::tcp, .tls = tls});
  c.wait(c.ctx.close());

  const Socket player = Socket::dial(address);
  player.write(tap.recording());
  CHECK(player.hung_up());
  log.await(encrypted ? "TLS failed" : "different shared secrets");
  CHECK(log.count("this is") == 1);
}

TEST_CASE("A hello that was changed on its way is caught inside TLS", "[tls][auth]") {
  Authority authority;
  const LinkOptions options = using_tls(authority.issue());
  const Log log;
  Cluster c;
  Tap tap(c.add_server({.log = log.sink(), .tls = authority.issue()}).address());
  tap.flip(GENERATE(11, 15, 47));  // shared memory, a reserved byte, the challenge
  check_refused(c.start(dial_link(tap.address(), options)).result(), "changed on the way");
  log.await("changed on the way");
}

TEST_CASE("A byte that is changed inside TLS breaks the link", "[tls][auth]") {
  Authority authority;
  const Log log;
  Cluster c;
  Tap tap(c.add_server({.log = log.sink(), .tls = authority.issue()}).address());
  c.spec.set("worker", 0, tap.address());
  c.connect({.transport = co::Transport::tcp, .tls = authority.issue()});
  tap.flip(tap.recording().size() + 50'000);
  CHECK(c.error_of(c.worker(0).put(watermarked(400'000)).fetch()).code() == co::Code::unavailable);
  log.await("damaged or forged");
  c.await_stats(0, [](const co::Stats& stats) { return stats.contexts == 0 && holds_nothing(stats); });
}

TEST_CASE("A TLS handshake that is silent, half done or junk disturbs nobody", "[tls][refusal]") {
  Authority authority;
  const co::TlsOptions tls = authority.issue();
  const Log log;
  Cluster c(1, {.tls = tls}, {.log = log.sink(), .tls = tls});
  const std::string address = c.servers[0].address();
  const Tap tap(address);
  c.wait(dial_link(tap.address(), using_tls(tls)));
  const std::string opening = tap.recording();
  const std::size_t client_hello = 5 + (256 * static_cast<unsigned char>(opening.at(hello_size + 3))) +
                                   static_cast<unsigned char>(opening.at(hello_size + 4));

  std::vector<Socket> idlers;
  for (const std::size_t length : {std::size_t{0}, std::size_t{3}, std::size_t{100}, client_hello}) {
    idlers.emplace_back(Socket::dial(address)).write(opening.substr(0, hello_size + length));
  }
  const Socket junk = Socket::dial(address);
  junk.write(opening.substr(0, hello_size) + "GET / HTTP/1.1\r\n\r\n");
  CHECK(junk.hung_up());
  log.await("TLS failed");

  CHECK(c.fetch(c.worker(0).put(number(1))) == number(1));
  c.connect({.tls = tls});
  CHECK(c.fetch(c.worker(0).put(number(2))) == number(2));
  for (const Socket& idler : idlers) idler.shut_down(SHUT_WR);
  for (const Socket& idler : idlers) CHECK(idler.hung_up());
}

TEST_CASE("A stranger cannot attach to a context, nor anyone take a link that is in use", "[tls][auth]") {
  Authority authority;
  Authority foreign("theirs");
  const co::TlsOptions tls = authority.issue();
  co::TlsOptions stranger = foreign.issue();
  stranger.authority = authority.file();
  Cluster c;
  const auto random = std::make_shared<WatchedRandom>();
  co::detail::Loop::of(c.runtime.executor())->replace_sources(co::detail::system_clock(), random);
  for (const int index : {0, 1}) c.spec.set("worker", index, c.add_server({.tls = tls}).address());
  c.connect({.tls = tls});
  const std::uint64_t context = random->context_called(c.wait(c.ctx.status()).links.at(0).context);
  const std::string address = c.servers[1].address();
  const co::detail::Attach as_first_worker{context, 1, 2, 0};

  for (const LinkOptions& options : {LinkOptions(), LinkOptions{.secret = passphrase}, using_tls(stranger)}) {
    CHECK(c.error_of(attach_to(address, options, as_first_worker)).code() == co::Code::unauthenticated);
  }
  check_error(c.error_of(attach_to(address, using_tls(tls), {context + 1, 1, 2, 0})), co::Code::aborted,
              "never existed");
  CHECK(c.error_of(attach_to(address, using_tls(tls), {context, 0, 2, 0})).code() == co::Code::unavailable);
  CHECK(c.fetch(c.worker(0).put(number(1)).to(c.worker(1))) == number(1));
  CHECK_FALSE(c.wait(attach_to(address, using_tls(tls), as_first_worker)));
  CHECK(c.fetch(c.worker(1).put(number(2)).to(c.worker(0))) == number(2));
}

TEST_CASE("Rings are taken only from the caller that has the link's token", "[tls][auth]") {
  using namespace co::detail;
  asio::io_context io;
  Nonce name{}, token{};
  system_random()->fill(name);
  system_random()->fill(token);
  Nonce guess = token;
  guess.back() ^= std::byte{1};
  const File listener = listen_on_host(name);

  const auto stranger = offer_rings(io.get_executor(), name, guess, "");
  CHECK(error_of([&] { take_rings(io.get_executor(), listener, token, ""); }).code() == co::Code::failed_precondition);

  const auto pushy = offer_rings(io.get_executor(), name, guess, "");
  const auto rightful = offer_rings(io.get_executor(), name, token, "");
  const auto taken = take_rings(io.get_executor(), listener, token, "");
  REQUIRE(taken->send_descriptor(listener.descriptor()));
  CHECK(File(rightful->take_descriptor()).descriptor() >= 0);
  CHECK(pushy->take_descriptor() < 0);
}
