#include <coterie/rendezvous/rendezvous.hpp>  // the path of release 0.2.0 leads here
