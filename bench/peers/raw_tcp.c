// What loopback TCP can do with no runtime in the way: two processes poll a bare socket.
// usage: raw_tcp pingpong|pingpong_rewrite

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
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

static void set_option(int level, int name, int value) {
  REQUIRE(!setsockopt(connection, level, name, &value, sizeof value));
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
  // Those of Coterie's settings for loopback that bear on speed.
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(IPPROTO_TCP, TCP_NOTSENT_LOWAT, 128 << 10);
  set_option(SOL_SOCKET, SO_RCVBUF, 512 << 10);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  fork_and_connect();
  wants_huge_pages = 1;
  measure(strcmp(argv[1], pingpong.name) == 0 ? pingpong : pingpong_rewrite);
  int status = 0;
  if (rank == 0) wait(&status);
  return status != 0;
}
