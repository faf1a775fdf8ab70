#include <coterie/rendezvous/mailbox.hpp>  // the path of release 0.2.0 leads here
