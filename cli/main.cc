#include <malloc.h>
#include <unistd.h>

#include <iostream>

#include "dtensor/cli/commands.h"
#include "dtensor/collectives/launcher.h"

int main(int argc, char** argv) {
  // A large model's index is millions of small blocks, which glibc would stop to merge again and
  // again.
  mallopt(M_MXFAST, 0);
  const bool is_dumb = dtensor::EnvironmentVariable("TERM") == "dumb";
  const bool colour =
      isatty(STDOUT_FILENO) != 0 && !dtensor::EnvironmentVariable("NO_COLOR") && !is_dumb;
  return dtensor::cli::Main(argc, argv,
                            {std::cout, std::cerr, colour, isatty(STDERR_FILENO) != 0 && !is_dumb});
}
