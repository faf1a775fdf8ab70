// What loopback TCP can do with no runtime in the way: two processes, each on a core of its own, poll a bare socket.
// usage: raw_tcp pingpong|pingpong_rewrite

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "method.h"

static int connection;

static void transfer(int sending, char* data, size_t length) {
  while (length != 0) {
    const ssize_t done =
        sending ? send(connection, data, length, MSG_DONTWAIT) : recv(connection, data, length, MSG_DONTWAIT);
    if (done < 0 && errno == EAGAIN) continue;
    REQUIRE(done > 0);
    data += done;
    length -= (size_t)done;
  }
}

static void send_to_other(const void* data, size_t length) { transfer(1, (char*)data, length); }

static void receive_from_other(void* data, size_t length) { transfer(0, data, length); }

static double slowest(double seconds) {
  double other = 0;
  send_to_other(&seconds, sizeof seconds);
  receive_from_other(&other, sizeof other);
  return seconds > other ? seconds : other;
}

static void fork_and_connect(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr* const generic = (struct sockaddr*)&address;
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  REQUIRE(!bind(listener, generic, length) && !listen(listener, 1) && !getsockname(listener, generic, &length));

  const pid_t child = fork();
  REQUIRE(child >= 0);
  rank = child == 0;
  connection = rank == 1 ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
  REQUIRE(rank == 1 || !connect(connection, generic, length));
  const int on = 1;
  REQUIRE(!setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
}

static void pin_to_core(int nth) {
  cpu_set_t cores;
  REQUIRE(!sched_getaffinity(0, sizeof cores, &cores) && nth < CPU_COUNT(&cores));
  int core = 0;
  while (!CPU_ISSET(core, &cores) || nth-- != 0) ++core;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  REQUIRE(!sched_setaffinity(0, sizeof cores, &cores));
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  fork_and_connect();
  pin_to_core(rank);
  measure(strcmp(argv[1], pingpong.name) == 0 ? pingpong : pingpong_rewrite);
  int status = 0;
  if (rank == 0) wait(&status);
  return status != 0;
}
