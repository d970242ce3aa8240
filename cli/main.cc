#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "dtensor/cli/commands.h"

int main(int argc, char** argv) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  const bool colour =
      isatty(STDOUT_FILENO) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
  return dtensor::cli::Main(
      argc, argv,
      {std::cout, std::cerr, colour, isatty(STDERR_FILENO) != 0 && variable("TERM") != "dumb"});
}
