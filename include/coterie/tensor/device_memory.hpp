#include <coterie/memory/device_memory.hpp>  // the path of release 0.2.0 leads here
