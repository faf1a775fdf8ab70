// usage: hindered_worker HINDRANCE [OPTION...]
// A worker that first makes one of the calls behind shared memory fail in its own process, or lowers one of its limits.

#include <coterie/server/worker_main.hpp>

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

namespace {

/// A system call, and the arguments that tell shared memory's use of it from any other.
struct Refused {
  unsigned call;
  std::map<unsigned, unsigned> arguments{};
};

bool refuse(const Refused& refused) {
  std::vector<std::pair<std::size_t, unsigned>> conditions{{offsetof(seccomp_data, nr), refused.call}};
  for (const auto& [index, value] : refused.arguments) {
    conditions.emplace_back(offsetof(seccomp_data, args) + (index * sizeof(std::uint64_t)), value);
  }
  std::vector<sock_filter> filter;
  for (std::size_t i = 0; i < conditions.size(); ++i) {
    const auto to_allow = static_cast<std::uint8_t>((2 * (conditions.size() - i)) - 1);
    filter.push_back({BPF_LD | BPF_W | BPF_ABS, 0, 0, static_cast<std::uint32_t>(conditions[i].first)});
    filter.push_back({BPF_JMP | BPF_JEQ | BPF_K, 0, to_allow, conditions[i].second});
  }
  filter.push_back({BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM});
  filter.push_back({BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW});
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

bool hinder(const std::string& hindrance) {
  constexpr unsigned future_write = 0x10;
  const std::map<std::string, Refused> calls{
      {"socket", {SYS_socket, {{0, AF_UNIX}}}},
      {"bind", {SYS_bind, {{2, sizeof(sockaddr_un)}}}},
      {"listen", {SYS_listen, {{1, 16}}}},
      {"connect", {SYS_connect, {{2, sizeof(sockaddr_un)}}}},
      {"accept4", {SYS_accept4, {{1, 0}}}},
      {"memfd_create", {SYS_memfd_create}},
      {"ftruncate", {SYS_ftruncate}},
      {"add_seals", {SYS_fcntl, {{1, F_ADD_SEALS}}}},
      {"get_seals", {SYS_fcntl, {{1, F_GET_SEALS}}}},
      {"seal_writes", {SYS_fcntl, {{1, F_ADD_SEALS}, {2, future_write | F_SEAL_SEAL}}}},
      {"mmap", {SYS_mmap, {{3, MAP_SHARED}}}},
      {"mmap_to_read", {SYS_mmap, {{2, PROT_READ}, {3, MAP_SHARED}}}},
      {"sendmsg", {SYS_sendmsg, {{2, MSG_NOSIGNAL | MSG_DONTWAIT}}}},
      {"recvmsg", {SYS_recvmsg, {{2, MSG_CMSG_CLOEXEC}}}},
  };
  const rlimit few{48, 48};
  const rlimit small{1 << 16, 1 << 16};
  if (hindrance == "descriptors") return setrlimit(RLIMIT_NOFILE, &few) == 0;
  if (hindrance == "file_size") return setrlimit(RLIMIT_FSIZE, &small) == 0;
  return hindrance == "none" || (calls.contains(hindrance) && refuse(calls.at(hindrance)));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc >= 2 && hinder(argv[1])) return coterie::worker_main(argc - 1, argv + 1);
  std::puts("cannot be hindered");
  return 1;
}
