#pragma once

// The build and the packages read it from here too.
#define DTENSOR_VERSION "1.1.0"
