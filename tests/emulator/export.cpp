// Hands a test build's back end to fastdet._C.Backend.at.
#include "core/backend.h"

namespace fastdet::FASTDET_ISA {
extern const Backend backend;
}

extern "C" __attribute__((visibility("default"))) const void* fastdet_backend() {
  return &fastdet::FASTDET_ISA::backend;
}
