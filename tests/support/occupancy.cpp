// NVIDIA's occupancy calculator, told the limits that sm_86, sm_89 and sm_120 share.
#include <cuda_occupancy.h>

// Returns -1 if the calculator refuses.
extern "C" int count_resident(int arch, int n_threads, int n_registers, int static_bytes, int dynamic_bytes) {
  cudaOccDeviceProp card;
  card.computeMajor = arch / 10, card.computeMinor = arch % 10, card.numSms = 1, card.warpSize = 32;
  card.maxThreadsPerBlock = 1024, card.maxThreadsPerMultiprocessor = 1536;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.sharedMemPerBlock = 48 << 10, card.sharedMemPerBlockOptin = 99 << 10;
  card.sharedMemPerMultiprocessor = 100 << 10, card.reservedSharedMemPerBlock = 1024;

  // As CudaDevice sets a kernel up: it may have all of a group's shared memory, and the carve-out is the default.
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = n_threads, kernel.numRegs = n_registers, kernel.numBlockBarriers = 1;
  kernel.sharedSizeBytes = static_bytes, kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = card.sharedMemPerBlockOptin - static_bytes;
  const cudaOccDeviceState state;

  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, n_threads, dynamic_bytes)) return -1;
  return result.activeBlocksPerMultiprocessor;
}
