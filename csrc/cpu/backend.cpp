#include "core/backend.h"

#define FASTDET_QUOTE(name) #name
#define FASTDET_NAME(name) FASTDET_QUOTE(name)

namespace fastdet::FASTDET_ISA {

FASTDET_DEFINE_BACKEND(FASTDET_NAME(FASTDET_ISA));

}  // namespace fastdet::FASTDET_ISA
