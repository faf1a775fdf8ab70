#include <coterie/server/worker_main.hpp>

#include "calls/procedures.hpp"

int main(int argc, char** argv) { return coterie::worker_main(argc, argv, procedures::all()); }
