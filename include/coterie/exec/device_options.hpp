#include <coterie/dataflow/device_options.hpp>  // the path of release 0.2.0 leads here
