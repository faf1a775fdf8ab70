#include <coterie/rendezvous/resources.hpp>  // the path of release 0.2.0 leads here
