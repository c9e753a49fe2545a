#include "core/backend.h"

#ifndef __CUDA_ARCH__
namespace fastdet::cuda {

FASTDET_DEFINE_BACKEND("cuda");

}  // namespace fastdet::cuda
#endif
