#include <coterie/cluster/timeline.hpp>  // the path of release 0.2.0 leads here
