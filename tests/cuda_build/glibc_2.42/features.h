// The host's features.h, with a version of at least 2.42.
#include_next <features.h>

#if !__GLIBC_PREREQ(2, 42)
#define INFINIOPS_OLDER_GLIBC
#undef __GLIBC_MINOR__
#define __GLIBC_MINOR__ 42
#endif
