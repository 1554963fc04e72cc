// The host's math.h, with the declarations that glibc 2.42 adds and that CUDA also has.
#include_next <math.h>

#ifdef INFINIOPS_OLDER_GLIBC
extern "C" double rsqrt(double) noexcept(true);
extern "C" float rsqrtf(float) noexcept(true);
#endif
