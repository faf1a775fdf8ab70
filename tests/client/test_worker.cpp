#include <coterie/server/worker_main.hpp>

#include "support/channel_ops.hpp"
#include "support/gate.hpp"

int main(int argc, char** argv) { return coterie::worker_main(argc, argv, with_channel_ops(Gate().added_to())); }
