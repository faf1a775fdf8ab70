#include "command/commands.hpp"

int main(int argc, char** argv) { return coterie::detail::command_main(argc, argv); }
