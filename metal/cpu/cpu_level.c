/* Tells which builds of the kernels this CPU can run. */
#include "kernels.h"

int gp_cpu_level(void) {
#if defined(__x86_64__)
    /* Every CPU with these two also has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") ? 2 : 1;
#elif defined(__aarch64__)
    return 1; /* NEON is part of the architecture. */
#endif
    return 0;
}
