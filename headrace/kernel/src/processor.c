// Tells Python, from the portable build, whether this processor can run the AVX2 build.
#include "kernel.h"

EXPORT bool has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
    return false;
#endif
}
