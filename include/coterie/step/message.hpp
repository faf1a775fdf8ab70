#include <coterie/rendezvous/message.hpp>  // the path of release 0.2.0 leads here
